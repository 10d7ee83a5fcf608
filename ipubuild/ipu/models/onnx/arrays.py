"""numpy's vocabulary, for terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipubuild.ipu.compiler.ops._base import axis_of, require
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Shape

Integers = Term | Sequence[int]  # Later opsets made inputs of some attributes.


def integers(given: Integers | None) -> list[int]:
    values = given.known().ravel() if isinstance(given, Term) else given or ()
    return [int(each) for each in values]


def cast(x: Term, type: str) -> Term:
    if x.type == type or (x.is_float and "float" in type and x.place not in ("constant", "host")):
        return x
    return ~~x if type == "bool" and x.place == "device" else x.apply("cast", type=type)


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
        if np.array_equal(known, range(size)):
            return reshape(x, shape)
    elif x.is_float and x.place != "host":
        rows = reshape(move_axis(x, axis, 0), (size, x.size // size))
        if x.is_static and not before:
            return reshape(rows.apply("embedding", indices), shape)
        found = rows.apply("embedding", flat) if x.is_static else _picked(rows, flat)
        return reshape(move_axis(reshape(found, (flat.size, *before, *after)), 0, axis), shape)
    require(flat.is_static or x.place != "device", "it picks booleans on the device by an input's values")
    return reshape(x.apply("gather", flat, axes=(axis,)), shape)


def _picked(rows: Term, indices: Term) -> Term:
    """An exchange cannot gather by value, so the host makes a matrix of ones and zeros that does."""
    every = rows.terms.arange(0, rows.shape[0])
    chosen = reshape(gather(every, indices, 0), (indices.size, 1)).apply("equal", every)
    return cast(chosen, rows.type).apply("matmul", rows, fp16=True)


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
