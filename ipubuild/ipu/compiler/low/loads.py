"""Finds each parameter's shards in the weight blobs, which hold whole matrices in panel order."""

from collections.abc import Mapping

import numpy as np

from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.formats import PANEL_BYTES, matrix_bytes, panel_width
from ipubuild.ipu.compiler.low.buffers import Place
from ipubuild.ipu.compiler.low.ir import Load
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.package.program import Scatter


def loads(mid: Mid, places: Mapping[str, Place]) -> tuple[Load, ...]:
    arrays: dict[str, dict[int, tuple[str, int]]] = {}
    for blob, held in mid.weights.items():
        start = 0
        for name, iteration in held:
            arrays.setdefault(name, {})[iteration] = blob, start
            value = mid.values[name]
            start += matrix_bytes(*value.layout.shape[1:], value.precision)
    return tuple(
        _load(name, tuple(found[iteration] for iteration in sorted(found)), places[name])
        for name, found in sorted(arrays.items())
    )


def _load(name: str, arrays: tuple[tuple[str, int], ...], place: Place) -> Load:
    """A shard has a run of rows in each of its panels."""
    shards, grain = place.value.layout.shards, panel_width(place.value.precision)
    stride = PANEL_BYTES * place.value.layout.rows[-1]
    columns = (
        place.tiles,
        np.full(len(place.tiles), place.offset),
        shards.column // grain * stride + PANEL_BYTES * shards.row,
        PANEL_BYTES * shards.rows,
        ceil_div(shards.columns, grain),
    )
    table = (column.astype(np.int32) for column in columns)
    return Load(place.buffer, Scatter(name, arrays, place.stride, stride, *table))
