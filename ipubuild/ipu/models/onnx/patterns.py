"""Recognises norms, GELU and SiLU by their dataflow. That makes a model faster, and changes no meaning."""

import math
from collections.abc import Sequence

import numpy as np

from ipubuild.ipu.models.onnx import attention
from ipubuild.ipu.models.onnx.arrays import reshape, transpose, without
from ipubuild.ipu.models.onnx.terms import Term

_MOST_FACTORS = 4


def recognised(term: Term) -> Term:
    """The operator that `term` completes, or else `term`."""
    if term.is_static or term.place in ("host", "ending"):
        return term
    return _norm(term) or _affine(term) or _activation(term) or attention.recognised(term) or term


def normalised(op: str, x: Term, axes: Sequence[int], epsilon: float) -> Term:
    """A `layernorm` or an `rmsnorm` over any axes, with a gain of one and no bias."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    turned, width = transpose(x, order), math.prod(x.shape[axis] for axis in axes)
    vectors = [np.ones(width), np.zeros(width)][: 1 + (op == "layernorm")]
    rows = reshape(turned, (*without(x.shape, axes), width)).apply(op, *vectors, epsilon=epsilon)
    return transpose(reshape(rows, turned.shape), np.argsort(order).tolist())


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


def _less_number(term: Term) -> tuple[Term, float]:
    """The other operand of a sum with a number, and that number."""
    for x, y in _both_ways(term, "add"):
        if (number := y.number()) is not None and x.shape == term.shape:
            return x, number
    return term, 0


def _both_ways(term: Term, op: str) -> list[tuple[Term, ...]]:
    return [term.operands, term.operands[::-1]] if term.op == op else []
