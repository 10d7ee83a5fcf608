"""Memory map, exchange fabric and limits."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]
Count = TypeVar("Count", int, Ints)

TILES = 1472
CLOCK_HZ = 1_500_000_000
MACS = {"fp16": 64, "fp8": 128}  # The most that a tile does in a cycle.

BASE, END = 0x4C000, 0xE8000
TILE_BYTES = END - BASE
INTERLEAVED = 0x80000  # Code runs only from below here. Above it, elements come in interleaved pairs.
ELEMENT = 0x4000
LOAD_LIMIT = 0xE7BB0
FETCH_AHEAD = 64
APERTURE, APERTURE_END = 0x50000, 0x58000  # The host's window, which transient values may borrow.
DATA_START = APERTURE_END + 1760  # Past the runtime's state.
CODE_START = 0x5C000  # The first element that holds no runtime state.
ALIGNMENT = 8

WORD = 4
TRANSFER_WORDS = 4148
TABLE_BYTES = 80 * 1024
TABLE_FRAGMENTS = 16384


def ceil_div(amount: Count, unit: Any) -> Count:
    quotient: Count = -(-amount // unit)
    return quotient


def round_up(amount: Count, unit: int) -> Count:
    return ceil_div(amount, unit) * unit


def element_span(start: Any, stop: Any) -> tuple[Ints, Ints]:
    """The address range [start, stop), widened to whole memory elements."""
    low, high = (np.where(address < INTERLEAVED, ELEMENT, 2 * ELEMENT) for address in (start, stop - 1))
    return start // low * low, ceil_div(stop, high) * high


def physical(tile: Ints) -> Ints:
    """Where logical tiles sit on the die. A tile's partner for paired transfers is `tile ^ 1`."""
    pair, lane = np.divmod(tile, 2)
    column, row = np.divmod(pair, 23)
    row = np.where(column % 2, 22 - row, row)
    place: Ints = 64 * row + 4 * (column // 2) + column % 2 + 2 * lane
    return place


def total_by(index: Ints, amounts: Any, length: int) -> Ints:
    """The sum of `amounts` for each index below `length`."""
    return np.bincount(index, np.broadcast_to(amounts, index.shape), length).astype(np.int64)
