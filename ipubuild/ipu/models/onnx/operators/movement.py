"""Shapes, constants, and the operators that only move elements."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ipubuild.ipu.compiler.ops._base import axis_of, require, resized
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import Integers, broadcast, concat, gather, integers, reshape, sliced
from ipubuild.ipu.models.onnx.operators.node import Node
from ipubuild.ipu.models.onnx.terms import Term


def _constant(*, node: Node, **given: Any) -> Term:
    ((name, value),) = given.items()
    require(name.startswith(("value_float", "value_int")), f"{name} is not supported")
    return node.terms.constant(np.array(value, np.float32 if "float" in name else np.int64))


def _filled(shape: Term, value: Term | None = None) -> Term:
    return broadcast(reshape(value or shape.terms.constant(np.float32(0)), ()), integers(shape))


def _range(start: Term, limit: Term, delta: Term, stash_type: int = 1) -> Term:
    first, stop, step = (each.known().item() for each in (start, limit, delta))
    count = start.terms.arange(0, max(0, math.ceil((stop - first) / step)))
    return start.like(first + count.known() * step)


def _shape(x: Term, start: int = 0, end: int | None = None) -> Term:
    return x.terms.constant(np.array(x.shape[start:end], np.int64))


def _reshape(x: Term, shape: Term, allowzero: int = 0) -> Term:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    return reshape(x, sizes)


def _squeeze(x: Term, axes: Integers | None = None) -> Term:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return reshape(x, arrays.without(x.shape, ones if axes is None else integers(axes)))


def _unsqueeze(x: Term, axes: Integers) -> Term:
    shape = (1,) * (x.rank + len(integers(axes)))
    added, sizes = {axis_of(shape, axis) for axis in integers(axes)}, iter(x.shape)
    require(len(added) == len(shape) - x.rank, "an axis is named twice")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(len(shape))])


def _tile(x: Term, repeats: Term) -> Term:
    for axis, count in enumerate(integers(repeats)):
        before, after = x.shape[:axis], x.shape[axis:]
        copies = broadcast(reshape(x, (*before, 1, *after)), (*before, count, *after))
        x = reshape(copies, resized(x.shape, axis, count * after[0]))
    return x


def _slice(x: Term, starts: Term, ends: Term, axes: Term | None = None, steps: Term | None = None) -> Term:
    chosen = integers(axes) if axes else range(starts.size)
    strides = integers(steps) if steps else [1] * starts.size
    for axis, start, end, step in zip(chosen, integers(starts), integers(ends), strides, strict=True):
        size = x.shape[axis_of(x.shape, axis)]
        x = sliced(x, axis, range(size)[max(start, -size) : end : step])
    return x


def _split(x: Term, split: Integers = (), axis: int = 0, num_outputs: int = 0, *, node: Node) -> list[Term]:
    size = x.shape[axis_of(x.shape, axis)]
    sizes = integers(split) or [math.ceil(size / node.outputs)] * node.outputs
    require(not integers(split) or (sum(sizes) == size and min(sizes) >= 0), f"{sizes} do not make up {size}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(x, axis, range(size)[start:stop]) for start, stop in edges]


def _pad(
    x: Term, pads: Term, value: Term | None = None, axes: Term | None = None, mode: Any = "constant"
) -> Term:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"the mode {mode} is not supported")
    chosen, widths = integers(axes) if axes else range(x.rank), integers(pads)
    for axis, before, after in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        size = x.shape[axis]
        x.terms.charge(size + max(0, before) + max(0, after))
        if mode == "constant":
            positions = np.arange(-before, size + after)
            if (is_border := (positions < 0) | (positions >= size)).any():
                x = concat([x, broadcast(reshape(value or x.like(0), ()), resized(x.shape, axis, 1))], axis)
            positions[is_border] = size
        else:
            kept = np.arange(max(0, -before), size - max(0, -after))
            positions = np.pad(kept, (max(0, before), max(0, after)), mode)
        x = gather(x, x.terms.constant(positions), axis)
    return x


def _positions(shape: tuple[int, ...], indices: list[Term]) -> Term:
    """As numpy's ravel_multi_index. An index may count from the end."""
    flat = indices[0].terms.constant(np.int64(0))
    for size, index in zip(shape, indices, strict=True):
        flat = flat * size + gather(flat.terms.arange(0, size), index, 0)
    return flat


def _counting(indices: Term, axis: int, rank: int) -> Term:
    """0, 1, 2... along one axis of `indices`."""
    size = indices.shape[axis]
    return reshape(indices.terms.arange(0, size), (size, *[1] * (rank - axis - 1)))


def gather_elements(x: Term, indices: Term, axis: int = 0) -> Term:
    every = [
        indices if at == axis_of(x.shape, axis) else _counting(indices, at, x.rank) for at in range(x.rank)
    ]
    return gather(reshape(x, [x.size]), _positions(x.shape, every), 0)


def _gather_nd(x: Term, indices: Term, batch_dims: int = 0) -> Term:
    every = [_counting(indices, axis, indices.rank - 1) for axis in range(batch_dims)]
    every += [gather(indices, x.terms.constant(np.int64(at)), -1) for at in range(indices.shape[-1])]
    leading, rest = x.shape[: len(every)], x.shape[len(every) :]
    return gather(reshape(x, (math.prod(leading), *rest)), _positions(leading, every), 0)


def _scatter_nd(x: Term, indices: Term, updates: Term, reduction: str = "none") -> Term:
    require(reduction == "none", f"the reduction {reduction} is not supported")
    leading, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    sources = x.terms.arange(0, math.prod(leading)).known().reshape(leading).copy()
    where = indices.known().reshape(-1, len(leading))
    sources[tuple(where.T)] = sources.size + np.arange(len(where))
    parts = [reshape(x, (sources.size, *rest)), reshape(updates, (len(where), *rest))]
    return gather(concat(parts, 0), x.terms.constant(sources), 0)


def _depth_to_space(x: Term, blocksize: int, mode: str = "DCR") -> Term:
    """The channels stay last throughout, where a convolution leaves them and wants them."""
    (batch, depth, height, width), side = x.shape, blocksize
    channels, rows = depth // side**2, arrays.move_axis(x, 1, -1)
    if mode == "DCR":
        blocks = arrays.transpose(
            reshape(rows, (batch, height, width, side, side, channels)), (0, 1, 3, 2, 4, 5)
        )
    else:
        blocks = arrays.transpose(
            reshape(rows, (batch, height, width, channels, side, side)), (0, 1, 4, 2, 5, 3)
        )
    return arrays.move_axis(reshape(blocks, (batch, height * side, width * side, channels)), -1, 1)


def _space_to_depth(x: Term, blocksize: int, mode: str = "DCR") -> Term:
    (batch, channels, height, width), side = x.shape, blocksize
    high, wide = height // side, width // side
    blocks = reshape(arrays.move_axis(x, 1, -1), (batch, high, side, wide, side, channels))
    blocks = arrays.transpose(blocks, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return arrays.move_axis(reshape(blocks, (batch, high, wide, channels * side**2)), -1, 1)


TABLE: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: concat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, shape: broadcast(x, np.broadcast_shapes(x.shape, integers(shape))),
    "Flatten": lambda x, axis=1: reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Gather": lambda x, indices, axis=0: gather(x, indices, axis),
    "GatherElements": gather_elements,
    "GatherND": _gather_nd,
    "NonZero": lambda x: x.terms.constant(np.argwhere(x.known()).T.astype(np.int64)),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": lambda x: x.terms.constant(np.int64(x.size)),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda x, perm=None: arrays.transpose(x, range(x.rank)[::-1] if perm is None else perm),
    "Unsqueeze": _unsqueeze,
}
