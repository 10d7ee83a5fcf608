"""Finds each parameter's shards in the weight blobs, which hold whole matrices in panel order."""

from collections.abc import Mapping

import numpy as np

from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.formats import PANEL_BYTES, panel_width
from ipubuild.ipu.compiler.geometry import enumerate_runs
from ipubuild.ipu.compiler.low.buffers import Place
from ipubuild.ipu.compiler.low.ir import Load
from ipubuild.ipu.compiler.mid.ir import Mid, Origin
from ipubuild.ipu.package.program import Scatter


def loads(mid: Mid, places: Mapping[str, Place]) -> tuple[Load, ...]:
    return tuple(_load(name, origin, places[name]) for name, origin in sorted(mid.weights.items()))


def _load(name: str, origin: Origin, place: Place) -> Load:
    """A shard has a run of rows in each of its panels. If its origin repeats, each panel is loaded alone."""
    shards, grain = place.value.layout.shards, panel_width(place.value.precision)
    first, panels = (origin.column + shards.column) // grain, ceil_div(shards.columns, grain)
    if origin.repeats:
        owner, panel = enumerate_runs(panels)
        tiles, count, stride, size = (
            place.tiles[owner],
            shards.rows[owner],
            0,
            np.full(len(owner), PANEL_BYTES),
        )
        address, offset = place.offset + panel * count * size, (first[owner] + panel) * size
    else:
        tiles, count, stride, size = (
            place.tiles,
            panels,
            PANEL_BYTES * origin.height,
            PANEL_BYTES * shards.rows,
        )
        address, offset = (
            np.full(len(tiles), place.offset),
            first * stride + PANEL_BYTES * (origin.row + shards.row),
        )
    table = (column.astype(np.int32) for column in (tiles, address, offset, size, count))
    return Load(place.buffer, Scatter(name, origin.arrays, place.stride, stride, *table))
