"""Resize. Sizes and places are worked out in FP32, as ONNX Runtime and torch do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx.arrays import gather, move_axis
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Array

_AMBIGUOUS = "runtimes align corners differently if a scale gives no whole size; export it with sizes"
_HALF = np.float32(0.5)
_TIE = 1e-6  # To ONNX Runtime, a place this near the middle between two elements is there.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
}


def _resize(
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    axes: Sequence[int] = (),
    **given: Any,
) -> Term:
    mode, rounding = given.get("mode", "nearest"), given.get("nearest_mode", "round_prefer_floor")
    mapping = given.get("coordinate_transformation_mode", "half_pixel")
    require(mode in ("nearest", "linear", "cubic"), f"the mode {mode} is not supported")
    require(rounding in _ROUNDINGS, f"the nearest_mode {rounding} is not supported")
    require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it must stretch, or have scales")
    require(mapping != "tf_crop_and_resize", "it must not crop")
    targets = sizes if sizes and sizes.size else scales
    require(targets, "it has neither scales nor sizes")
    for axis, target in zip(axes or range(x.rank), targets.known() if targets else (), strict=True):
        size = x.shape[axis]
        scale = np.float32(target) / np.float32(size if targets is sizes else 1)
        length = int(target if targets is sizes else scale * np.float32(size))
        require(length > 0, f"it leaves nothing of an axis of {size}")
        is_whole = targets is sizes or abs(float(scale) * size - length) < 1e-3
        require(is_whole or mapping != "align_corners", _AMBIGUOUS)
        if scale == 1:
            continue
        x.terms.charge(length if mode == "nearest" else length * size)
        places = _places(mapping, size, length, scale).astype(float)
        if mode == "nearest":
            nearest = _ROUNDINGS[rounding](places)
            x = gather(x, x.terms.constant(np.clip(nearest, 0, size - 1).astype(np.int64)), axis)
        else:
            require(x.is_float, "it interpolates integers")
            matrix = _matrix(size, places, float(scale), given)
            x = move_axis(move_axis(x, axis, -1).apply("matmul", matrix, fp16=True), -1, axis)
    return x


def _places(mapping: str, size: int, length: int, scale: np.float32) -> Array:
    """Where each element of the result lies among those of the input."""
    at = np.arange(length, dtype=np.float32)
    offset = np.float32(size / 2) * (1 - np.float32(length) / (scale * np.float32(size)))
    places: dict[str, Array] = {
        "asymmetric": at / scale,
        "align_corners": at * np.float32(size - 1) / np.float32(max(1, length - 1)),
        "tf_half_pixel_for_nn": (at + _HALF) / scale,
        "half_pixel": (centred := (at + _HALF) / scale - _HALF),
        "pytorch_half_pixel": centred * (length > 1),
        "half_pixel_symmetric": (offset + (at.astype(float) + 0.5) / scale - 0.5).astype(np.float32),
    }
    require(mapping in places, f"the coordinate_transformation_mode {mapping} is not supported")
    return places[mapping]


def _matrix(size: int, places: Array, scale: float, given: dict[str, Any]) -> Array:
    """What to multiply by. To antialias, the filter is widened. Each end's element goes on past it."""
    is_cubic, a = given["mode"] == "cubic", given.get("cubic_coeff_a", -0.75)
    step = min(1, scale) if given.get("antialias") else 1
    reach = math.ceil((1 + is_cubic) / step)
    taps = np.add.outer(np.floor(places).astype(int), range(-reach, reach + 2))
    d = np.abs(taps - places[:, None]) * step
    weights = np.maximum(0, 1 - d)
    if is_cubic:
        weights = np.where(
            d < 1, ((a + 2) * d - a - 3) * d * d + 1, (d < 2) * a * (((d - 5) * d + 8) * d - 4)
        )
    if given.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < size)
    matrix = np.zeros((size, len(places)))
    columns = np.arange(len(places))[:, None]
    np.add.at(matrix, (np.clip(taps, 0, size - 1), columns), weights / weights.sum(axis=1, keepdims=True))
    return matrix


TABLE: dict[str, Callable[..., Any]] = {"Resize": _resize}
