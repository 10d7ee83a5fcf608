"""Moves an array between the host and the shards of a port, all those of one shape at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import DTYPES, PANEL_BYTES, from_panels, matrix_bytes, to_panels
from ipubuild.ipu.package.program import Port
from ipubuild.ipu.sim.sandbox import locate


def write(memory: Ints, port: Port, array: NDArray[Any]) -> None:
    for shards, shape, stored, starts in _by_shape(memory, port):
        blocks = sliding_window_view(array.reshape(-1, port.width), shape)[
            port.row[shards], port.column[shards]
        ]
        panels = to_panels(blocks.reshape(-1, shape[1]))
        by_shard = panels.reshape(len(panels), len(shards), -1).swapaxes(0, 1)
        stored[starts] = np.ascontiguousarray(by_shard).reshape(len(shards), -1).view(np.uint8)


def read(memory: Ints, port: Port) -> NDArray[np.float32]:
    array = np.full(port.shape, np.nan, np.float32)
    for shards, (rows, columns), stored, starts in _by_shape(memory, port):
        by_panel = stored[starts].reshape(len(shards), -1, rows * PANEL_BYTES).swapaxes(0, 1)
        panels = np.ascontiguousarray(by_panel).view(DTYPES[port.precision])
        blocks = sliding_window_view(array.reshape(-1, port.width), (rows, columns), writeable=True)
        values = from_panels(panels, len(shards) * rows, columns)
        blocks[port.row[shards], port.column[shards]] = values.reshape(-1, rows, columns)
    return array


def _by_shape(memory: Ints, port: Port) -> Iterator[tuple[Ints, tuple[int, int], Ints, Ints]]:
    """For each shape: its shards, the shape, a view of a shard at every address, and the shards' own."""
    shapes, starts = port.rows.astype(np.int64) << 32 | port.columns, locate(port.tile, port.address)
    for shape in np.unique(shapes).tolist():
        shards, (rows, columns) = np.flatnonzero(shapes == shape), divmod(shape, 1 << 32)
        stored = sliding_window_view(memory, matrix_bytes(rows, columns, port.precision), writeable=True)
        yield shards, (rows, columns), stored, starts[shards]
