"""What exchanges cost, from the sizes of shards alone. Sizes may be arrays, for many grids at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ipubuild.ipu.chip.chip import WORD, ceil_div, round_up
from ipubuild.ipu.chip.exchange import BARRIER, PAIRABLE_WORDS, SMALLEST_PRICE
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, widest
from ipubuild.ipu.compiler.remembering import remembered

PHASE = BARRIER + 96  # With the latency of the furthest tile.
PAIRABLE_ROWS = PAIRABLE_WORDS * WORD // PANEL_BYTES  # A panel of fewer rows is too short to be paired.
_ROW = PANEL_BYTES // WORD


class Shard(NamedTuple):
    """The largest of a matrix whose rows are cut into `parts`. With no parts, the cuts may be anywhere."""

    rows: Any
    columns: Any
    parts: Any = 0

    @property
    def size(self) -> Any:
        return self.rows * self.columns

    def lines_up_with(self, other: "Shard") -> Any:
        """Whether one's cuts are among the other's."""
        low, high = np.minimum(self.parts, other.parts), np.maximum(self.parts, other.parts)
        return (low > 0) & (high % np.maximum(1, low) == 0)


@remembered
def largest_shard(layout: Layout) -> Shard:
    return Shard(widest(layout.rows), round_up(widest(layout.columns), 16), layout.counts["r"])


@remembered
def shards_on(grids: Sequence[tuple[int, ...]], rows: int, columns: int, grain: int) -> Shard:
    """The largest of a matrix on each of these grids, if its columns are cut at multiples of `grain`."""
    down, across = np.array(grids).T
    return Shard(ceil_div(rows, down), round_up(ceil_div(columns, across), grain), down)


def lane(shard: Shard, other: Shard, precision: Precision = "fp16") -> Any:
    """The cycles to send or receive a shard, if those at the other end are like `other`."""
    panels = ceil_div(shard.columns, panel_width(precision))
    # Unless the cuts line up, some shard has a single row on the other side of one.
    stray = ~shard.lines_up_with(other) & (shard.rows > 1)
    rest = shard.rows - stray
    are_counted = (shard.parts > 0) & (other.parts > 0)
    pieces = np.where(
        are_counted, ceil_div(other.parts, np.maximum(1, shard.parts)), ceil_div(rest, other.rows)
    )
    by_panel = panels * (np.maximum(_ROW * rest, SMALLEST_PRICE * pieces) + SMALLEST_PRICE * stray)
    flat = np.maximum(_ROW * panels, SMALLEST_PRICE * ceil_div(shard.columns, other.columns))
    return np.where((shard.rows == 1) & (other.rows == 1), flat, by_panel)


@remembered
def regrouping(source: Shard, destination: Shard, count: int = 1, precision: Precision = "fp16") -> Any:
    """The cycles, beside the barrier, of moving `count` matrices from one size of shard to another."""
    return np.maximum(count * lane(destination, source, precision), lane(source, destination, precision))


@remembered
def sending_on(shard: Shard) -> Any:
    """The cycles to send a result to a reader of which nothing is known."""
    return lane(shard, Shard(shard.rows + 1, 16))
