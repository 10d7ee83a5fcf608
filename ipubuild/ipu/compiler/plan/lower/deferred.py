"""Matrices whose steps wait for their first reader, so that the two can agree on a grid."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import define

from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div, round_up
from ipubuild.ipu.chip.exchange import BARRIER
from ipubuild.ipu.compiler.mid.layout import Layout, widest
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.spreading import GRAIN
from ipubuild.ipu.compiler.plan.lower.views import View

Wish = Sequence[Grid]  # The grids in which a reader could use a matrix where it lies.
Shard = tuple[Any, Any]  # The rows and columns of the largest one. They may be arrays, for many grids.
PHASE = BARRIER + 96  # With the latency of the furthest tile.
# The schedule prices a fragment by its words alone. Plans must not count on that, so choosing charges each
# as a row of a strided copy.
FRAGMENT = 14


@define(eq=False)
class Deferred:
    """`costs` gives the cycles that it takes to have the matrix in each of some grids."""

    costs: Callable[[Wish], Ints]
    write: Callable[[Wish], View]
    written: View | None = None

    def view(self, wish: Wish = ()) -> View:
        self.written = self.written or self.write(wish)
        return self.written


def shards_of(grids: Wish, rows: int, columns: int) -> Shard:
    down, across = np.array(grids).T
    return ceil_div(rows, down), round_up(ceil_div(columns, across), GRAIN)


def largest_shard(layout: Layout) -> Shard:
    return widest(layout.rows), round_up(widest(layout.columns), 16)


def regrouping(source: Shard, destination: Shard, count: int = 1) -> Any:
    """The cycles, beside the barrier, of moving `count` FP16 matrices from one size of shard to another."""
    (source_rows, source_columns), (rows, columns) = source, destination
    are_flat = (source_rows == 1) & (rows == 1)
    fragments = np.where(
        are_flat, ceil_div(columns, source_columns), ceil_div(rows, source_rows) * ceil_div(columns, 16)
    )
    words = 2 * np.maximum(count * rows * columns, source_rows * source_columns) // WORD
    return words + FRAGMENT * count * fragments
