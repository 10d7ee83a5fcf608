"""Reductions, running sums and rankings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ipubuild.ipu.compiler.ops._base import axis_of, require
from ipubuild.ipu.models.onnx.arrays import (
    Integers,
    absolute,
    integers,
    reduce,
    reshape,
    select,
    sliced,
    without,
)
from ipubuild.ipu.models.onnx.operators.movement import gather_elements
from ipubuild.ipu.models.onnx.terms import Term

Reduce = Callable[[Term, Sequence[int]], Term]


def _reduction(function: Reduce) -> Callable[..., Term]:
    def reduction(x: Term, axes: Integers = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Term:
        chosen = integers(axes) or ([] if noop_with_empty_axes else [*range(x.rank)])
        result = function(x, chosen)
        return result if keepdims else reshape(result, without(x.shape, chosen))

    return reduction


def _minimum(x: Term, axes: Sequence[int]) -> Term:
    def flip(y: Term) -> Term:
        return y * -1 if y.is_float else ~y if y.type == "bool" else y.like(-1) - y

    return flip(reduce("max", flip(x), axes))


def _length(x: Term, axes: Sequence[int]) -> Term:
    require(x.is_float, "it takes floats")
    return reduce("sum", x * x, axes).apply("sqrt")


def _log_sum_exp(x: Term, axes: Sequence[int]) -> Term:
    """Even FP32 holds exponentials only up to that of 88, so a finite highest is taken out."""
    require(x.is_float, "it takes floats")
    highest = reduce("max", x, axes)
    shift = select(absolute(highest).apply("less", float("inf")), highest, 0)
    return reduce("sum", (x - shift).apply("exp"), axes).apply("log") + shift


def _extreme(op: str, order: str) -> Callable[..., Term]:
    """The last of equal extremes comes last in the `order` that leads up to them."""

    def extreme(x: Term, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Term:
        axis = axis_of(x.shape, axis)
        found = x.apply(order if select_last_index else op, axes=(axis,))
        found = sliced(found, axis, range(found.shape[axis])[-1:])
        return found if keepdims else reshape(found, without(x.shape, [axis]))

    return extreme


def _top(x: Term, k: Term, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Term]:
    axis, (count,) = axis_of(x.shape, axis), integers(k)
    require(0 <= count <= x.shape[axis], f"it takes {count} of {x.shape[axis]} values")
    indices = sliced(x.apply("argsort_down" if largest else "argsort", axes=(axis,)), axis, range(count))
    return [gather_elements(x, indices, axis), indices]


def _cumulative_sum(x: Term, along: Term, exclusive: int = 0, reverse: int = 0) -> Term:
    axis = axis_of(x.shape, *integers(along))
    order = range(x.shape[axis])[:: -1 if reverse else 1]
    x = sliced(x, axis, order)
    sums = x.apply("cumsum", axes=(axis,))
    return sliced(sums - x if exclusive else sums, axis, order)


_PLAIN = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceProd": "product", "ReduceSum": "sum"}
TABLE: dict[str, Callable[..., Any]] = {
    **{name: _reduction(functools.partial(reduce, op)) for name, op in _PLAIN.items()},
    "ArgMax": _extreme("argmax", "argsort"),
    "ArgMin": _extreme("argmin", "argsort_down"),
    "CumSum": _cumulative_sum,
    "ReduceL1": _reduction(lambda x, axes: reduce("sum", absolute(x), axes)),
    "ReduceL2": _reduction(_length),
    "ReduceLogSum": _reduction(lambda x, axes: reduce("sum", x, axes).apply("log")),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMin": _reduction(_minimum),
    "ReduceSumSquare": _reduction(lambda x, axes: reduce("sum", x * x, axes)),
    "TopK": _top,
}
