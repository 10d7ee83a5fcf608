"""Convolution and pooling."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipubuild.ipu.compiler.ops._base import require, resized
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.arrays import broadcast, concat, gather, move_axis, reshape, sliced, transpose
from ipubuild.ipu.models.onnx.terms import Term

MAX_WINDOW = 1 << 14


def _sliding(
    x: Term,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> dict[str, Any]:
    axes = x.rank - 2
    require(axes in (1, 2), f"it slides over {axes} axes, and 1 or 2 are supported")
    strides, dilations = (list(each or [1] * axes) for each in (strides, dilations))
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * axes
    padding = [[pads[axis], pads[axes + axis]] for axis in range(axes)]
    for axis, size in enumerate(x.shape[2:] if auto_pad.startswith("SAME") else ()):
        span = (kernel_shape[axis] - 1) * dilations[axis] + 1
        total = max(0, (size - 1) // strides[axis] * strides[axis] + span - size)
        padding[axis] = sorted([total // 2, total - total // 2], reverse=auto_pad == "SAME_LOWER")
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _conv(x: Term, weight: Term, bias: Term | None = None, group: int = 1, **given: Any) -> Term:
    given["kernel_shape"] = weight.shape[2:]
    sliding = _sliding(x, **given)
    return x.apply("conv", weight, *[bias] * bool(bias), groups=group, **sliding)


def _conv_transpose(
    x: Term,
    weight: Term,
    bias: Term | None = None,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **given: Any,
) -> Term:
    """A convolution makes each place within a stride as channels of its own, and so multiplies few zeros."""
    given["kernel_shape"] = weight.shape[2:]
    sliding = _sliding(x, auto_pad="NOTSET" if auto_pad == "NOTSET" else "VALID", **given)
    (batch, channels, *sizes), (_, outputs, *window), strides = x.shape, weight.shape, sliding["stride"]
    axes, padding, crops = len(sizes), [], []
    for axis, (size, taps, stride) in enumerate(zip(sizes, window, strides, strict=True)):
        apart, (before, after) = sliding["dilation"][axis], sliding["padding"][axis]
        whole = (size - 1) * stride + (taps - 1) * apart + 1 + (output_padding[axis] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            cut = whole - (output_shape[axis - axes] if output_shape else size * stride)
            before = max(0, cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2)
            after = cut - before
        count = math.ceil(((taps - 1) * apart + 1) / stride)
        x.terms.charge(count * stride)
        # For each place and each tap of the convolution, the tap of the weight, or the zero after those.
        tap, between = np.divmod(np.add.outer(np.arange(stride), stride * np.arange(count)[::-1]), apart)
        at = 2 + 2 * axis
        filled = concat([weight, broadcast(weight.like(0), resized(weight.shape, at, 1))], at)
        weight = gather(filled, x.terms.constant(np.where((between == 0) & (tap < taps), tap, taps)), at)
        padding.append([count - 1, max(0, math.ceil((whole - after) / stride) - size)])
        crops.append(range(before, whole - after))
    weight = reshape(weight, (group, channels // group, *weight.shape[1:]))
    weight = transpose(weight, (0, *range(3, weight.rank, 2), 2, 1, *range(4, weight.rank, 2)))
    weight = reshape(weight, (math.prod(weight.shape[: 2 + axes]), *weight.shape[2 + axes :]))
    ones = [1] * axes
    y = move_axis(x.apply("conv", weight, groups=group, stride=ones, dilation=ones, padding=padding), 1, -1)
    y = reshape(y, (*(grid := y.shape[:-1]), group, *strides, outputs))
    y = transpose(y, (0, *(at for axis in range(axes) for at in (1 + axis, 2 + axes + axis)), 1 + axes, -1))
    y = reshape(y, (batch, *map(operator.mul, grid[1:], strides), group * outputs))
    for axis, crop in enumerate(crops, 1):
        y = sliced(y, axis, crop)
    return move_axis(y + bias if bias else y, -1, 1)


def _pool(
    op: str, x: Term, ceil_mode: int = 0, count_include_pad: int = 0, storage_order: int = 0, **given: Any
) -> Term:
    """With `ceil_mode`, a last window may overhang the padding. What lies out there is never counted.

    A window loses the taps that never reach the input.
    """
    sliding, window, shares = _sliding(x, **given), list(given["kernel_shape"]), []
    require(
        max(window) <= MAX_WINDOW, f"its window is {window}, and the limit is {MAX_WINDOW:,} along an axis"
    )
    may_overhang = ceil_mode and given.get("auto_pad", "NOTSET") == "NOTSET"
    for axis, (before, after) in enumerate(sliding["padding"]):
        size, stride, apart = x.shape[2 + axis], sliding["stride"][axis], sliding["dilation"][axis]
        spare = before + size + after - (window[axis] - 1) * apart - 1
        if may_overhang and spare + -spare % stride < before + size:
            spare += -spare % stride
        require(spare >= 0, "the window is larger than the padded input")
        x.terms.charge((spare // stride + 1) * window[axis])
        taps = np.add.outer(range(-before, spare - before + 1, stride), range(0, window[axis] * apart, apart))
        inside = (taps >= 0) & (taps < size)
        require(inside.any(axis=1).all(), "a window lies wholly in the padding")
        first, last = np.flatnonzero(inside.any(axis=0))[[0, -1]].tolist()
        window[axis] = last - first + 1
        start, stop = int(taps[0, first]), int(taps[-1, last]) + 1
        x = sliced(x, 2 + axis, range(max(0, start), size))
        sliding["padding"][axis] = [max(0, -start), max(0, stop - size)]
        counted = taps < size + after if count_include_pad else inside
        shares.append(counted.sum(axis=1) / window[axis])
    pooled, share = x.apply(op, window=window, **sliding), functools.reduce(np.multiply.outer, shares)
    return pooled if op == "max_pool" or (share == 1).all() else pooled * (1 / share)


TABLE: dict[str, Callable[..., Any]] = {
    "AveragePool": functools.partial(_pool, "average_pool"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x: arrays.reduce("mean", x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: arrays.reduce("max", x, range(2, x.rank)),
    "MaxPool": functools.partial(_pool, "max_pool"),
}
