"""Resize. Sizes and nearest places are worked out in FP32, as ONNX Runtime and torch do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ipubuild.ipu.compiler.ops._base import require
from ipubuild.ipu.models.onnx.arrays import gather, move_axis
from ipubuild.ipu.models.onnx.terms import Term
from ipubuild.ipu.package.steps import Array

_AMBIGUOUS = "runtimes align corners differently if a scale gives no whole size; export it with sizes"
_HALF = np.float32(0.5)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _resize(
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    axes: Sequence[int] = (),
    **given: Any,
) -> Term:
    mapping = given.get("coordinate_transformation_mode", "half_pixel")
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
        if given.get("mode", "nearest") == "nearest":
            x.terms.charge(length)
            places = _places(mapping, size, length, scale).astype(float)
            nearest = _ROUNDINGS[given.get("nearest_mode", "round_prefer_floor")](places)
            x = gather(x, x.terms.constant(np.clip(nearest, 0, size - 1).astype(np.int64)), axis)
        else:
            require(x.is_float, "it interpolates integers")
            x.terms.charge(size * max(size, length))
            matrix = _matrix(size, length, None if is_whole else scale, given)
            x = move_axis(move_axis(x, axis, -1).apply("matmul", matrix, fp16=True), -1, axis)
    return x


def _places(mapping: str, size: int, length: int, scale: np.float32) -> Array:
    """Where each element of the result lies among those of the input."""
    at = np.arange(length, dtype=np.float32)
    places: dict[str, Array] = {
        "asymmetric": at / scale,
        "align_corners": at * np.float32(size - 1) / np.float32(max(1, length - 1)),
        "tf_half_pixel_for_nn": (at + _HALF) / scale,
        "half_pixel": (centred := (at + _HALF) / scale - _HALF),
        "pytorch_half_pixel": centred * (length > 1),
        "half_pixel_symmetric": size / 2 * (1 - length / (scale * size)) + (at + _HALF) / scale - _HALF,
    }
    require(mapping in places, f"the coordinate_transformation_mode {mapping} is not supported")
    return places[mapping]


def _matrix(size: int, length: int, scale: np.float32 | None, given: dict[str, Any]) -> Array:
    """It is linear in each axis, so ONNX's own Resize of an identity gives the matrix to multiply by."""
    names = ["x", "", "", "target"] if scale is None else ["x", "", "target"]
    target = np.array([size, length] if scale is None else [np.float32(1), scale])
    resize: Any = ReferenceEvaluator(helper.make_node("Resize", names, ["y"], **given))
    matrix: Array = resize.run(None, {"x": np.eye(size), "target": target})[0]
    return matrix


TABLE: dict[str, Callable[..., Any]] = {"Resize": _resize}
