"""Layouts that share a matrix's blocks among more tiles: for weights at rest, packing and partial sums."""

import math

import numpy as np

from ipubuild.ipu.chip.chip import WORD, ceil_div
from ipubuild.ipu.chip.exchange import PAIRABLE_WORDS
from ipubuild.ipu.chip.formats import BYTES, PANEL_BYTES, Precision, matrix_bytes, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, cut, refine, widest

GRAIN = 32  # Columns. A matrix that is cut at these can be cast to FP8 where it lies.
PAIRABLE_ROWS = PAIRABLE_WORDS * WORD // PANEL_BYTES  # A panel of fewer rows is too short to be paired.
_SMALLEST = 256  # Bytes. Smaller pieces would cost more in tables than they save.
_FRAGMENT = 8  # What one more transfer for a block is worth, in bytes of its largest piece.


def spread(
    blocks: Layout, tiles: int, precision: Precision, piece_rows: int | None = None, least_rows: int = 1
) -> Layout:
    """Cuts each block into pieces, of at most `piece_rows` rows if the tiles suffice, with no replicas."""
    height, width = widest(blocks.rows), widest(blocks.columns)
    panels = ceil_div(width * BYTES[precision], PANEL_BYTES)
    room = tiles // (blocks.groups * blocks.counts["r"] * blocks.counts["c"])
    if piece_rows is None:
        room = min(room, ceil_div(matrix_bytes(height, width, precision), _SMALLEST))
        down = np.arange(1, max(1, min(room, height // least_rows)) + 1)
    else:
        down = np.array([max(1, min(room, ceil_div(height, piece_rows)))])
    across = np.clip(room // down, 1, panels)
    largest = ceil_div(height, down) * ceil_div(panels, across) * PANEL_BYTES
    best = np.argmin(largest + _FRAGMENT * np.where(down > 1, down * panels, across))
    columns = refine(blocks.columns, int(across[best]), panel_width(precision))
    return Layout(refine(blocks.rows, int(down[best])), columns, blocks.groups)


def by_rows(groups: int, rows: int, columns: int, tiles: int) -> Layout:
    """The canonical layout: whole rows."""
    return Layout(cut(rows, tiles // groups), (0, columns), groups)


def beside(layout: Layout, one_row: bool = False, columns: int | None = None) -> Layout:
    """On the same owners: a single row, or rows of these `columns`, for all the shards that share them."""
    shared = "r" * one_row + "c" * (columns is not None)
    order = "".join(dict.fromkeys("x" if axis in shared else axis for axis in layout.canonical().order))
    replicas = math.prod(layout.counts[axis] for axis in shared)
    rows, across = (0, 1) if one_row else layout.rows, layout.columns if columns is None else (0, columns)
    return Layout(rows, across, layout.groups, replicas, order=order)
