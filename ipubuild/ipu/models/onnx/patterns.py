"""Recognises norms, GELU and SiLU by their dataflow. Taken apart in FP16, a norm overflows."""

import math
from collections.abc import Sequence

import numpy as np

from ipubuild.ipu.models.onnx import attention
from ipubuild.ipu.models.onnx.arrays import reduce, reshape, transpose, without
from ipubuild.ipu.models.onnx.terms import Term

TINIEST = 2.0**-24  # In FP16.
_MOST_FACTORS = 4


def recognised(term: Term) -> Term:
    """The operator that `term` completes, or else `term`."""
    if term.is_static or term.place == "host":
        return term
    return (
        _norm(term)
        or _affine(term)
        or _activation(term)
        or _length(term)
        or _log_sum_exp(term)
        or attention.masked_softmax(term)
        or attention.recognised(term)
        or term
    )


def normalised(op: str, x: Term, axes: Sequence[int], epsilon: float) -> Term:
    """A `layernorm` or an `rmsnorm` over any axes, with a gain of one and no bias."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    turned, width = transpose(x, order), math.prod(x.shape[axis] for axis in axes)
    vectors = [np.ones(width), np.zeros(width)][: 1 + (op == "layernorm")]
    rows = reshape(turned, (*without(x.shape, axes), width)).apply(op, *vectors, epsilon=epsilon)
    return transpose(reshape(rows, turned.shape), np.argsort(order).tolist())


def length(x: Term, axes: Sequence[int], factor: float = 1, epsilon: float = 0) -> Term:
    """sqrt(factor * sum(x * x) + epsilon). Elements are scaled to at most 1, so that FP16 holds the sum."""
    extra = math.sqrt(epsilon / factor)  # One more element of this size adds epsilon.
    largest = reduce("max", x.apply("maximum", x * -1), axes).apply("maximum", max(extra, TINIEST))
    unit, last = x / largest, x.like(extra) / largest
    total = reduce("sum", unit * unit, axes)
    return (total + last * last if extra else total).apply("sqrt") * math.sqrt(factor) * largest


def _norm(term: Term) -> Term | None:
    """x / sqrt(mean(x * x) + epsilon), where x may be centred first."""
    pairs = [(x, y.operands[0]) for x, y in _both_ways(term, "multiply") if y.op == "reciprocal"]
    for x, root in [term.operands] if term.op == "divide" else pairs:
        if root.op != "sqrt":
            continue
        mean, epsilon = _less_number(root.operands[0])
        square = mean.operands[0] if mean.op == "mean" else mean
        if mean.op == "mean" and square.op == "multiply" and square.operands == (x, x) and epsilon >= 0:
            axes = mean.attributes["axes"]
            if x.op == "subtract" and (centre := x.operands[1]).op == "mean":  # noqa: SIM102
                if centre.operands[0] is x.operands[0] and centre.attributes["axes"] == axes:
                    return normalised("layernorm", x.operands[0], axes, epsilon)
            return normalised("rmsnorm", x, axes, epsilon)
    return None


def _affine(term: Term) -> Term | None:
    """A norm takes in the gain, and then the bias, that follow it."""
    for norm, vector in _both_ways(term, "multiply") or _both_ways(term, "add"):
        is_vector = vector.is_static and vector.shape[-1:] == term.shape[-1:] == (vector.size,)
        if norm.op in ("layernorm", "rmsnorm") and norm.shape == term.shape and is_vector:
            x, gain, *bias = norm.operands
            vector = reshape(vector, gain.shape)
            if term.op == "multiply" and gain.is_all(1) and all(each.is_all(0) for each in bias):
                return x.apply(norm.op, vector, *bias, **norm.attributes).standing_for(norm)
            if term.op == "add" and bias and bias[0].is_all(0):
                return x.apply(norm.op, gain, vector, **norm.attributes).standing_for(norm)
    return None


def _activation(term: Term) -> Term | None:
    coefficient, factors = _factors(term)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 and factors[0].shape == term.shape else ():
        if coefficient == 1 and gate.op == "sigmoid" and gate.operands == (x,):
            return x.apply("silu")
        curve, one = _less_number(gate)
        if not (coefficient == 0.5 and one == 1 and curve.op in ("erf", "tanh") and x.shape == term.shape):
            continue
        if curve.op == "erf" and _is_product(curve.operands[0], math.sqrt(0.5), [x]):
            return x.apply("gelu", exact=True)
        slope, (inner, *others) = _factors(curve.operands[0])
        if curve.op == "tanh" and _is_near(slope, math.sqrt(2 / math.pi)) and not others:  # noqa: SIM102
            if any(a is x and _is_product(b, 0.044715, [x] * 3) for a, b in _both_ways(inner, "add")):
                return x.apply("gelu", exact=False)
    return None


def _length(term: Term) -> Term | None:
    """The root of a sum of squares, which may be scaled, and then guarded against zero."""
    if term.op != "sqrt":
        return None
    guarded, least = _less_number(term.operands[0], "maximum")
    scaled, epsilon = _less_number(guarded)
    factor, factors = _factors(scaled)
    total = _unreshaped(factors[0]) if len(factors) == 1 else term
    if total.op != "sum" or factor <= 0 or min(least, epsilon) < 0:
        return None
    (square,) = total.operands
    if square.op != "multiply" or square.operands[0] is not square.operands[1]:
        return None
    root = reshape(length(square.operands[0], total.attributes["axes"], factor, epsilon), term.shape)
    return root.apply("maximum", math.sqrt(least)) if least else root


def _log_sum_exp(term: Term) -> Term | None:
    """FP16 holds exponentials only up to that of 11, so this takes out the largest, and the count."""
    total = _unreshaped(term.operands[0]) if term.op == "log" else term
    if term.op != "log" or total.op != "sum" or total.operands[0].op != "exp":
        return None
    x, axes = total.operands[0].operands[0], total.attributes["axes"]
    highest = reduce("max", x, axes)
    mean = reduce("mean", (x - highest).apply("exp"), axes)
    return reshape(mean.apply("log") + math.log(x.size / mean.size) + highest, term.shape)


def _factors(term: Term) -> tuple[float, list[Term]]:
    """A product's number, and its other factors."""
    factors: list[Term] = []
    coefficient, waiting = 1.0, [term]
    while waiting:
        each = waiting.pop()
        if (number := each.number()) is not None:
            coefficient *= number
        elif each.op == "multiply" and len(factors) + len(waiting) < _MOST_FACTORS:
            waiting += each.operands
        elif each.op == "divide" and (divisor := each.operands[1].number()):
            coefficient, waiting = coefficient / divisor, [*waiting, each.operands[0]]
        else:
            factors.append(each)
    return coefficient, factors


def _is_product(term: Term, coefficient: float, factors: list[Term]) -> bool:
    found, others = _factors(term)
    return _is_near(found, coefficient) and others == factors


def _is_near(found: float, wanted: float) -> bool:
    return math.isclose(found, wanted, rel_tol=2**-11)  # An FP16 model has its constants rounded so.


def _unreshaped(term: Term) -> Term:
    return term.operands[0] if term.op == "reshape" else term


def _less_number(term: Term, op: str = "add") -> tuple[Term, float]:
    """The other operand of an `op` with a number, and that number."""
    for x, y in _both_ways(term, op):
        if (number := y.number()) is not None and x.shape == term.shape:
            return x, number
    return term, 0


def _both_ways(term: Term, op: str) -> list[tuple[Term, ...]]:
    return [term.operands, term.operands[::-1]] if term.op == op else []
