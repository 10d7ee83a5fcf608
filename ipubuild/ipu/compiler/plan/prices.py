"""What exchanges cost, from the sizes of shards alone. Sizes may be arrays, for many grids at once."""

from typing import Any

import numpy as np

from ipubuild.ipu.chip.chip import WORD, ceil_div, round_up
from ipubuild.ipu.chip.exchange import BARRIER, PAIRABLE_WORDS, SMALLEST_PRICE
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, widest

Shard = tuple[Any, Any]  # The rows and columns of the largest one.
PHASE = BARRIER + 96  # With the latency of the furthest tile.
PAIRABLE_ROWS = PAIRABLE_WORDS * WORD // PANEL_BYTES  # A panel of fewer rows is too short to be paired.


def largest_shard(layout: Layout) -> Shard:
    return widest(layout.rows), round_up(widest(layout.columns), 16)


def lane(shard: Shard, other: Shard, precision: Precision = "fp16") -> Any:
    """The cycles to send or receive a shard, if those at the other end have the size `other`."""
    (rows, columns), (other_rows, other_columns) = shard, other
    panels = ceil_div(columns, panel_width(precision))
    are_flat = (rows == 1) & (other_rows == 1)
    transfers = np.where(are_flat, ceil_div(columns, other_columns), ceil_div(rows, other_rows) * panels)
    return np.maximum(rows * panels * (PANEL_BYTES // WORD), SMALLEST_PRICE * transfers)


def regrouping(source: Shard, destination: Shard, count: int = 1, precision: Precision = "fp16") -> Any:
    """The cycles, beside the barrier, of moving `count` matrices from one size of shard to another."""
    return np.maximum(count * lane(destination, source, precision), lane(source, destination, precision))
