"""Gives the tiles' SRAM its first contents: NaN everywhere, and then the weights."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from ipubuild.ipu.chip.chip import TILE_BYTES, Ints
from ipubuild.ipu.package.program import Package, Scatter
from ipubuild.ipu.sim.sandbox import Sandbox, locate
from ipubuild.ipu.sim.threads import Rounds


def load(sandbox: Sandbox, package: Package) -> None:
    tiles, threads = package.program.tiles, sandbox.threads
    count = min(tiles, threads.tasks_for(tiles * TILE_BYTES))
    parts = pairwise(tiles * part // count for part in range(count + 1))
    threads.run(Rounds([[partial(_tiles, sandbox, package, *part) for part in parts]], threads.number))


def _tiles(sandbox: Sandbox, package: Package, first: int, end: int, _: int) -> None:
    sandbox.fill(slice(first, end))
    for scatter in package.program.weights:
        rows = np.flatnonzero((scatter.tile >= first) & (scatter.tile < end))
        shapes = scatter.count[rows].astype(np.int64) << 32 | scatter.size[rows]
        for shape in np.unique(shapes):
            _shards(sandbox.bytes, package.weights, scatter, rows[shapes == shape])


def _shards(memory: Ints, blobs: Mapping[str, Ints], scatter: Scatter, rows: Ints) -> None:
    """Copies shards of one shape, all at once."""
    count, size = int(scatter.count[rows[0]]), int(scatter.size[rows[0]])
    addresses, offsets = locate(scatter.tile[rows], scatter.address[rows]), scatter.offset[rows]
    destinations = _windows(memory, count, size, size)
    for iteration, (blob, start) in enumerate(scatter.arrays):
        sources = _windows(blobs[blob][start:], count, size, scatter.stride)
        destinations[addresses + iteration * scatter.step] = sources[offsets]


def _windows(data: Ints, count: int, size: int, stride: int) -> Ints:
    """A view whose element i is the `count` runs of `size` bytes that start at byte i, `stride` apart."""
    starts = len(data) - ((count - 1) * stride + size) + 1
    return np.ndarray((starts, count, size), np.uint8, data, 0, (1, stride, 1))
