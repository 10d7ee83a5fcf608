"""Layouts that share a matrix's blocks among more tiles: for weights at rest, packing and partial sums."""

import math
from collections.abc import Callable

import numpy as np

from ipubuild.ipu.chip.chip import Ints, ceil_div
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, cut, refine, widest
from ipubuild.ipu.compiler.plan.prices import Shard
from ipubuild.ipu.compiler.remembering import remembered

_SMALLEST = 256  # Bytes. Smaller pieces would cost more in tables than they save.
_FRAGMENT = 8  # What one more transfer for a block is worth, in bytes of its largest piece.


@remembered
def spread(
    blocks: Layout, tiles: int, precision: Precision, piece_rows: int | None = None, least_rows: int = 1
) -> Layout:
    """Cuts each block into pieces, of at most `piece_rows` rows if the tiles suffice, with no replicas."""
    height, panels, room = _sizes(blocks, tiles, precision)
    if piece_rows is None:
        room = min(room, ceil_div(height * panels * PANEL_BYTES, _SMALLEST))
        down = np.arange(1, max(1, min(room, height // least_rows)) + 1)
    else:
        down = np.array([max(1, min(room, ceil_div(height, piece_rows)))])
    across = np.clip(room // down, 1, panels)
    largest = ceil_div(height, down) * ceil_div(panels, across) * PANEL_BYTES
    best = np.argmin(largest + _FRAGMENT * np.where(down > 1, down * panels, across))
    return _refined(blocks, down[best], across[best], precision)


def cheapest(
    blocks: Layout, tiles: int, cost: Callable[[Shard], Ints], precision: Precision = "fp16"
) -> Layout:
    """Cuts each block into the pieces that cost least, and into the fewest rows of those."""
    height, panels, room = _sizes(blocks, tiles, precision)
    down = np.arange(1, min(height, max(1, room)) + 1)
    across = np.clip(room // down, 1, panels)
    columns = panel_width(precision) * ceil_div(panels, across)
    best = cost(Shard(ceil_div(height, down), columns, down * blocks.counts["r"])).argmin()
    return _refined(blocks, down[best], across[best], precision)


def _sizes(blocks: Layout, tiles: int, precision: Precision) -> tuple[int, int, int]:
    """The rows and panels of the largest block, and the tiles that each block can have."""
    panels = ceil_div(widest(blocks.columns), panel_width(precision))
    return widest(blocks.rows), panels, tiles // (blocks.groups * blocks.counts["r"] * blocks.counts["c"])


def _refined(blocks: Layout, down: int, across: int, precision: Precision) -> Layout:
    rows, parts = refine(blocks.rows, int(down)), blocks.counts["r"]
    if blocks.rows == cut(rows[-1], parts) and len(rows) == parts * down + 1:
        rows = cut(rows[-1], parts * int(down))  # Then finer even cuts line up with these.
    return Layout(rows, refine(blocks.columns, int(across), panel_width(precision)), blocks.groups)


def by_rows(groups: int, rows: int, columns: int, tiles: int) -> Layout:
    """The canonical layout: whole rows."""
    return Layout(cut(rows, tiles // groups), (0, columns), groups)


@remembered
def beside(layout: Layout, one_row: bool = False, columns: int | None = None) -> Layout:
    """On the same owners: a single row, or rows of these `columns`, for all the shards that share them."""
    shared = "r" * one_row + "c" * (columns is not None)
    order = "".join(dict.fromkeys("x" if axis in shared else axis for axis in layout.canonical().order))
    replicas = math.prod(layout.counts[axis] for axis in shared)
    rows, across = (0, 1) if one_row else layout.rows, layout.columns if columns is None else (0, columns)
    return Layout(rows, across, layout.groups, replicas, order=order)
