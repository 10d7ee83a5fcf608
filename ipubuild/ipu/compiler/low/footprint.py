"""How much room a tile's tables can need, known before any address is."""

from collections.abc import Iterable

import numpy as np

from ipubuild.ipu.chip import chip, exchange
from ipubuild.ipu.compiler.low.ir import Calls, Exchange, Step


def table_bound(steps: Iterable[Step], tiles: int) -> int:
    """Exchange tables, as if no receive continued another, up to their cap; and the list of calls."""
    tables, calls = np.zeros((2, tiles), np.int64)
    for step in steps:
        if isinstance(step, Calls):
            calls += chip.total_by(step.tile, step.kernel.call_bytes, tiles)
        elif isinstance(step, Exchange):
            tables += phase_bytes(step, tiles, continuing=False)
    return int((np.minimum(tables, chip.TABLE_BYTES) + calls).max())


def phase_bytes(step: Exchange, tiles: int, *, continuing: bool) -> chip.Ints:
    """Each tile's table, if every receive continues the one before, or else if none does."""
    senders = np.concatenate([copy.sender for copy in step.copies])
    words = np.concatenate([copy.words for copy in step.copies])
    receives = sum(exchange.received(copy.receivers, copy.audience, tiles) for copy in step.copies)
    return exchange.table_bytes(tiles, senders, words, receives, receives if continuing else 0)
