"""numpy's vocabulary, for terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipubuild.ipu.chip.formats import fits_fp16
from ipubuild.ipu.compiler.ops._base import axis_of, require
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Shape

Integers = Term | Sequence[int]  # Later opsets made inputs of some attributes.
_MOST_SELECTED = 1 << 20


def integers(given: Integers | None) -> list[int]:
    values = given.known().ravel() if isinstance(given, Term) else given or ()
    return [int(each) for each in values]


def cast(x: Term, type: str) -> Term:
    if x.type == type or (x.is_float and "float" in type and x.place not in ("constant", "host")):
        return x
    if x.op == "cast" and x.place == "ending" and x.operands[0].type == "bool":  # The device has 0 and 1 too.
        return cast(x.operands[0], type)
    return ~~x if type == "bool" and x.place == "device" else x.apply("cast", type=type)


def absolute(x: Term) -> Term:
    return x if "uint" in x.type else x.apply("maximum", x * -1)


def select(condition: Term, x: Term, y: Any) -> Term:
    return condition.apply("select", x, x.like(y))


def reshape(x: Term, shape: Sequence[int]) -> Term:
    x = x.operands[0] if x.op == "reshape" else x
    return x if x.shape == tuple(shape) else x.apply("reshape", to=tuple(shape))


def with_rank(x: Term, rank: int) -> Term:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast(x: Term, shape: Sequence[int]) -> Term:
    if x.size == math.prod(shape) and np.broadcast_shapes(x.shape, shape) == tuple(shape):
        return reshape(x, shape)
    return x.apply("broadcast", to=tuple(shape))


def transpose(x: Term, axes: Sequence[int]) -> Term:
    """If it undoes earlier transposes, with or without reshapes between them, it is a reshape."""
    result = term = x.apply("transpose", axes=tuple(axis_of(x.shape, axis) for axis in axes))
    order = np.empty(result.shape, bool)  # Only its strides are used.
    while term.op in ("reshape", "transpose"):
        (operand,) = term.operands
        if term.op == "transpose":
            order = order.transpose(np.argsort(term.attributes["axes"]))
        try:
            order, term = order.reshape(operand.shape, copy=False), operand
        except ValueError:
            break
        if order.flags.c_contiguous:
            return reshape(term, result.shape)
    return result


def move_axis(x: Term, axis: int, to: int) -> Term:
    order = list(range(x.rank))
    order.insert(to % x.rank, order.pop(axis))
    return transpose(x, order)


def by_head(x: Term, heads: int) -> Term:
    """`[batch, tokens, heads * width]` as `[batch, heads, tokens, width]`."""
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def by_token(x: Term) -> Term:
    batch, heads, tokens, width = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def concat(parts: Sequence[Term], axis: int) -> Term:
    first, *others = [part for part in parts if part.size] or parts
    return first.apply("concat", *others, axes=(axis_of(first.shape, axis),)) if others else first


def sliced(x: Term, axis: int, positions: range) -> Term:
    return gather(x, x.terms.arange(positions.start, positions.stop, positions.step), axis)


def gather(x: Term, indices: Term, axis: int) -> Term:
    """As numpy's take."""
    axis = axis_of(x.shape, axis)
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    require("int" in indices.type, "its indices are not integers")
    shape, flat = (*before, *indices.shape, *after), reshape(indices, [indices.size])
    if flat.is_static:
        known = flat.known()
        require(((known >= -size) & (known < size)).all(), f"an index leaves an axis of {size}")
        if len(known) == size and np.array_equal(known, np.arange(size)):
            return reshape(x, shape)
    elif flat.place != "ending" and not _host_gathers(x):
        rows = reshape(move_axis(x, axis, 0), (size, x.size // size))
        if x.is_static and not before:
            return reshape(rows.apply("embedding", indices), shape)
        found = rows.apply("embedding", flat) if x.is_static else _picked(rows, flat)
        return reshape(move_axis(reshape(found, (flat.size, *before, *after)), 0, axis), shape)
    return reshape(x.apply("gather", flat, axes=(axis,)), shape)


def _host_gathers(x: Term) -> bool:
    """Whether a step of the host's picks from it. A lookup would round a table to FP16."""
    if x.place == "constant":
        return not (x.is_float and fits_fp16(x.known()))
    return x.place in ("host", "ending")


def _picked(rows: Term, indices: Term) -> Term:
    """An exchange cannot gather by value, so the host makes a matrix of ones and zeros that does.

    Selecting by it keeps any value, but takes room for every pair of an index and an element.
    """
    every = rows.terms.arange(0, rows.shape[0])
    chosen = reshape(gather(every, indices, 0), (indices.size, 1)).apply("equal", every)
    values = cast(rows, "float32")
    if chosen.size * rows.shape[1] > _MOST_SELECTED:
        return cast(cast(chosen, "float32").apply("matmul", values, fp16=True), rows.type)
    if rows.shape[1] == 1:
        return cast(reduce("sum", select(chosen, reshape(values, (1, rows.size)), 0), [1]), rows.type)
    selected = select(reshape(chosen, (*chosen.shape, 1)), values, 0)
    return cast(reshape(reduce("sum", selected, [1]), (indices.size, rows.shape[1])), rows.type)


def reduce(op: str, x: Term, axes: Sequence[int]) -> Term:
    """The axes are kept, with a size of 1."""
    chosen = tuple(sorted({axis_of(x.shape, axis) for axis in axes}))
    if op == "mean" and chosen and x.place not in ("constant", "host"):
        return x.apply("mean", axes=chosen, keepdims=True)
    if op == "mean":
        return reduce("sum", x, axes) / math.prod(x.shape[axis] for axis in chosen)
    return x.apply(op, axes=chosen) if chosen else x


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    dropped = {axis_of(shape, axis) for axis in axes}
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)
