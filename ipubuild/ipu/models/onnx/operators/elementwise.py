"""Arithmetic, logic, activations and reductions."""

import functools
from collections.abc import Callable
from typing import Any

from ipubuild.ipu.compiler.ops._base import axis_of, require
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import Integers, cast, integers, reshape, select, sliced, without
from ipubuild.ipu.models.onnx.file import type_of
from ipubuild.ipu.models.onnx.patterns import TINIEST, length, recognised
from ipubuild.ipu.models.onnx.terms import Term


def _direct(op: str) -> Callable[..., Term]:
    """Its result is of its first operand and the next, and of that and the next, and so on."""
    return lambda first, *others: functools.reduce(lambda x, y: x.apply(op, y), others, first)


def _unary(op: str) -> Callable[..., Term]:
    return lambda x: x.apply(op)


def _add(x: Term, y: Term) -> Term:
    """A bias comes second, where the planner looks for it."""
    return y + x if x.is_static else x + y


def _negative(x: Term) -> Term:
    return x * -1


def _absolute(x: Term) -> Term:
    return x if "uint" in x.type else x.apply("maximum", _negative(x))


def _divide(x: Term, y: Term) -> Term:
    """A guard against zero, such as 1e-12, must be one that FP16 can hold."""
    guard = y.operands[0] if y.op == "broadcast" else y
    is_guard = guard.op in ("add", "maximum") and guard.place == "device"
    if is_guard and 0 < (guard.operands[1].number() or 0) < TINIEST:
        y = arrays.broadcast(guard.operands[0].apply(guard.op, TINIEST), y.shape)
    return y.apply("reciprocal") if x.is_float and x.number() == 1 and x.rank <= y.rank else x / y


def _power(x: Term, y: Term) -> Term:
    """The powers that norms and GELU use get the form by which those are recognised."""
    exponent = y.number() if x.is_float and y.rank <= x.rank else None
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent == 0.5 else recognised(x.apply("sqrt")).apply("reciprocal")
    return x.apply("power", cast(y, x.type) if x.is_float else y)


def _mod(x: Term, y: Term, fmod: int = 0) -> Term:
    require(not fmod, "fmod is not supported")
    return x.apply("remainder", y)


def _at_most(x: Term, y: Term) -> Term:
    return x.apply("less", y).apply("maximum", x.apply("equal", y))


def _clip(x: Term, low: Any = None, high: Any = None) -> Term:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _hard_sigmoid(x: Term, alpha: float = 0.2, beta: float = 0.5) -> Term:
    return _clip(x * alpha + beta, 0, 1)


def _dropout(x: Term, ratio: Any = None, training: Term | None = None, seed: int = 0) -> Term:
    require(not (training and training.known()), "it is in training mode; export the model for inference")
    return x


def _reduction(reduce: Callable[[Term, list[int]], Term]) -> Callable[..., Term]:
    def reduction(x: Term, axes: Integers = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Term:
        chosen = integers(axes) or ([] if noop_with_empty_axes else [*range(x.rank)])
        result = reduce(x, chosen)
        return result if keepdims else reshape(result, without(x.shape, chosen))

    return reduction


def _minimum(x: Term, axes: list[int]) -> Term:
    flip = _negative if x.is_float else Term.__invert__ if x.type == "bool" else lambda y: y.like(-1) - y
    return flip(arrays.reduce("max", flip(x), axes))


def _length(x: Term, axes: list[int]) -> Term:
    require(x.is_float, "it takes floats")
    return length(x, axes)


def _argmax(x: Term, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Term:
    require(not select_last_index, "select_last_index is not supported")
    result = x.apply("argmax", axes=(axis_of(x.shape, axis),))
    return result if keepdims else reshape(result, without(x.shape, [axis]))


def _cumulative_sum(x: Term, along: Term, exclusive: int = 0, reverse: int = 0) -> Term:
    axis = axis_of(x.shape, *integers(along))
    order = range(x.shape[axis])[:: -1 if reverse else 1]
    x = sliced(x, axis, order)
    sums = x.apply("cumsum", axes=(axis,))
    return sliced(sums - x if exclusive else sums, axis, order)


def _triangle(x: Term, k: Term | None = None, upper: int = 1) -> Term:
    rows, columns = (x.terms.arange(0, size) for size in x.shape[-2:])
    diagonal = reshape(rows, (rows.size, 1)) + (k or 0)
    return select(~(columns.apply("less", diagonal) if upper else diagonal.apply("less", columns)), x, 0)


_DIRECT = {"Sum": "add", "Sub": "subtract", "Max": "maximum", "Min": "minimum"}
_DIRECT |= {"And": "minimum", "Or": "maximum", "Equal": "equal", "Less": "less"}
_UNARY = ("Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sqrt", "Tanh")
_REDUCTIONS = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceProd": "product", "ReduceSum": "sum"}
TABLE: dict[str, Callable[..., Any]] = {
    **{name: _direct(op) for name, op in _DIRECT.items()},
    **{name: _unary(name.lower()) for name in _UNARY},
    **{name: _reduction(functools.partial(arrays.reduce, op)) for name, op in _REDUCTIONS.items()},
    "Abs": _absolute,
    "Add": _add,
    "ArgMax": _argmax,
    "Cast": lambda x, to, saturate=1, round_mode="up": cast(x, type_of(to)),
    "CastLike": lambda x, y, saturate=1, round_mode="up": cast(x, y.type),
    "Ceil": lambda x: _negative(_negative(x).apply("floor")),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "Dropout": _dropout,
    "Gelu": lambda x, approximate="none": x.apply("gelu", exact=approximate != "tanh"),
    "Greater": lambda x, y: y.apply("less", x),
    "GreaterOrEqual": lambda x, y: _at_most(y, x),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Identity": lambda x: x,
    "IsNaN": lambda x: ~x.apply("equal", x),
    "LeakyRelu": lambda x, alpha=0.01: select(x.apply("less", 0), x * alpha, x),
    "LessOrEqual": _at_most,
    "Mod": _mod,
    "Mul": Term.__mul__,
    "Neg": _negative,
    "Not": Term.__invert__,
    "Pow": _power,
    "ReduceL2": _reduction(_length),
    "ReduceMin": _reduction(_minimum),
    "Sign": lambda x: cast(x.like(0).apply("less", x), x.type) - cast(x.apply("less", 0), x.type),
    "Swish": lambda x, alpha=1.0: x * (x * alpha).apply("sigmoid"),
    "Trilu": _triangle,
    "Where": select,
    "Xor": lambda x, y: ~x.apply("equal", y),
}
