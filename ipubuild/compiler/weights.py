"""The weights stage: tensors to the bytes of their shards. It knows layouts, and no tiles or addresses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.compiler.graph.ir import Tensor
from ipubuild.compiler.mid.layout import Layout
from ipubuild.errors import BuildError
from ipubuild.target.chip import ceil_div
from ipubuild.target.formats import Precision, panel_width, to_f143, to_panels


@frozen
class Home:
    """Where a parameter rests. Rows of the layout past the parameter's own are zero."""

    source: tuple[Tensor, ...]
    layout: Layout
    precision: Precision
    scale: int


@frozen
class WeightSet:
    homes: tuple[Home, ...]

    def tensors(self) -> list[Tensor]:
        return [tensor for home in self.homes for tensor in home.source]


def pack(weights: WeightSet, read: Callable[[Tensor], NDArray[Any]]) -> bytes:
    pieces = []
    for home in weights.homes:
        _, height, width = home.layout.shape
        matrix = np.concatenate([_encode(tensor, read(tensor), home).ravel() for tensor in home.source])
        panels = to_panels(np.pad(matrix, (0, height * width - len(matrix))).reshape(height, width))
        shards, grain = home.layout.shards, panel_width(home.precision)
        edges = [
            shards.column // grain,
            ceil_div(shards.column + shards.columns, grain),
            shards.row,
            shards.row + shards.rows,
        ]
        pieces += [
            panels[left:right, top:bottom].tobytes()
            for left, right, top, bottom in np.transpose(edges).tolist()
        ]
    return b"".join(pieces)


def _encode(tensor: Tensor, values: NDArray[Any], home: Home) -> NDArray[Any]:
    if home.precision == "fp8":
        return to_f143(values, home.scale)
    with np.errstate(over="ignore"):
        halves = values.astype("<f2")
    if not np.isfinite(halves).all():
        raise BuildError(
            f"The tensor {tensor.name} has a value that FP16 cannot hold (the largest is 65504)."
        )
    return halves
