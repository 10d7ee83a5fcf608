"""Arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import cast, reshape, select
from ipubuild.ipu.models.onnx.file import type_of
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


def _divide(x: Term, y: Term) -> Term:
    return y.apply("reciprocal") if x.is_float and x.number() == 1 and x.rank <= y.rank else x / y


def _power(x: Term, y: Term) -> Term:
    """The powers that norms and GELU use get the form by which those are recognised."""
    exponent = y.number() if x.is_float and y.rank <= x.rank else None
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent == 0.5 else x.apply("sqrt").apply("reciprocal")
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


def _leaky(x: Term, slope: Any) -> Term:
    return x.apply("maximum", 0) + x.apply("minimum", 0) * x.like(slope)


def _selu(x: Term, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Term:
    return x.apply("elu", alpha=alpha) * gamma


def _is_infinite(x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    wanted = [-math.inf] * detect_negative + [math.inf] * detect_positive
    found: Term = x.apply("less", x)  # Nothing is.
    for each in wanted:
        found = found.apply("maximum", x.apply("equal", each))
    return found


def _dropout(x: Term, ratio: Any = None, training: Term | None = None, seed: int = 0) -> Term:
    require(not (training and training.known()), "it is in training mode; export the model for inference")
    return x


def _triangle(x: Term, k: Term | None = None, upper: int = 1) -> Term:
    rows, columns = (x.terms.arange(0, size) for size in x.shape[-2:])
    diagonal = reshape(rows, (rows.size, 1)) + (k or 0)
    return select(~(columns.apply("less", diagonal) if upper else diagonal.apply("less", columns)), x, 0)


_DIRECT = {"Sum": "add", "Sub": "subtract", "Max": "maximum", "Min": "minimum"}
_DIRECT |= {"And": "minimum", "Or": "maximum", "Equal": "equal", "Less": "less"}
_UNARY = (
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Log",
    "Reciprocal",
    "Relu",
    "Sigmoid",
    "Sin",
    "Softplus",
    "Sqrt",
    "Tanh",
)
TABLE: dict[str, Callable[..., Any]] = {
    **{name: _direct(op) for name, op in _DIRECT.items()},
    **{name: _unary(name.lower()) for name in _UNARY},
    "Abs": arrays.absolute,
    "Add": _add,
    "Cast": lambda x, to, saturate=1, round_mode="up": cast(x, type_of(to)),
    "CastLike": lambda x, y, saturate=1, round_mode="up": cast(x, y.type),
    "Ceil": lambda x: _negative(_negative(x).apply("floor")),
    "Celu": lambda x, alpha=1.0: (x / alpha).apply("elu", alpha=1.0) * alpha,
    "Clip": _clip,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": lambda x, alpha=1.0: x.apply("elu", alpha=alpha),
    "Gelu": lambda x, approximate="none": x.apply("gelu", exact=approximate != "tanh"),
    "Greater": lambda x, y: y.apply("less", x),
    "GreaterOrEqual": lambda x, y: _at_most(y, x),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "IsNaN": lambda x: ~x.apply("equal", x),
    "LeakyRelu": lambda x, alpha=0.01: _leaky(x, alpha),
    "LessOrEqual": _at_most,
    "Mean": lambda *parts: _direct("add")(*parts) / len(parts),
    "Mish": lambda x: x * x.apply("softplus").apply("tanh"),
    "Mod": _mod,
    "Mul": Term.__mul__,
    "Neg": _negative,
    "Not": Term.__invert__,
    "Pow": _power,
    "PRelu": _leaky,
    "Selu": _selu,
    "Sign": lambda x: cast(x.like(0).apply("less", x), x.type) - cast(x.apply("less", 0), x.type),
    "Softsign": lambda x: x / (arrays.absolute(x) + 1),
    "Swish": lambda x, alpha=1.0: x * (x * alpha).apply("sigmoid"),
    "Trilu": _triangle,
    "Where": select,
    "Xor": lambda x, y: ~x.apply("equal", y),
}
