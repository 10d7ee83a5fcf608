"""Convolution, pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx import arrays
from ipubuild.ipu.models.onnx.terms import Term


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


def _pool(
    op: str, x: Term, ceil_mode: int = 0, count_include_pad: int = 0, storage_order: int = 0, **given: Any
) -> Term:
    """With `ceil_mode`, a last window may overhang the padding. What lies out there is never counted."""
    sliding, window, shares = _sliding(x, **given), given["kernel_shape"], []
    may_overhang = ceil_mode and given.get("auto_pad", "NOTSET") == "NOTSET"
    for axis, (before, after) in enumerate(sliding["padding"]):
        size, stride, apart = x.shape[2 + axis], sliding["stride"][axis], sliding["dilation"][axis]
        spare = before + size + after - (window[axis] - 1) * apart - 1
        if may_overhang and spare + -spare % stride < before + size:
            sliding["padding"][axis][1] += -spare % stride
            spare += -spare % stride
        x.terms.charge(max(0, spare) // stride * window[axis])
        taps = np.add.outer(range(0, spare + 1, stride), range(0, window[axis] * apart, apart))
        low, high = (0, before + size + after) if count_include_pad else (before, before + size)
        shares.append(((taps >= low) & (taps < high)).mean(axis=1))
    pooled, counted = x.apply(op, window=window, **sliding), functools.reduce(np.multiply.outer, shares)
    return pooled if op == "max_pool" or counted.min() == 1 else pooled * (1 / counted)


def _resize(
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    axes: Sequence[int] = (),
    **given: Any,
) -> Term:
    """It is linear in each axis, so ONNX's own Resize of an identity gives the matrix to multiply by."""
    require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it must stretch, or have scales")
    require(given.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it must not crop")
    name, targets = ("sizes", sizes) if sizes and sizes.size else ("scales", scales)
    require(targets, "it has neither scales nor sizes")
    inputs = ["x", "", "", "sizes"] if name == "sizes" else ["x", "", "scales"]
    resize: Any = ReferenceEvaluator(helper.make_node("Resize", inputs, ["y"], **given))
    for axis, target in zip(axes or range(x.rank), targets.known() if targets else (), strict=True):
        size = x.shape[axis]
        if target == (same := size if name == "sizes" else 1):
            continue
        x.terms.charge(size * max(size, math.ceil(target / same * size)))
        (matrix,) = resize.run(None, {"x": np.eye(size), name: np.array([same, target], target.dtype)})
        if given.get("mode", "nearest") == "nearest":
            x = arrays.gather(x, x.terms.constant(matrix.argmax(axis=0)), axis)
        else:
            require(x.is_float, "it interpolates integers")
            x = arrays.move_axis(arrays.move_axis(x, axis, -1).apply("matmul", matrix, fp16=True), -1, axis)
    return x


TABLE: dict[str, Callable[..., Any]] = {
    "AveragePool": functools.partial(_pool, "average_pool"),
    "Conv": _conv,
    "GlobalAveragePool": lambda x: arrays.reduce("mean", x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: arrays.reduce("max", x, range(2, x.rank)),
    "MaxPool": functools.partial(_pool, "max_pool"),
    "Resize": _resize,
}
