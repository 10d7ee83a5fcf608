"""What transfers cost in time and in table space."""

import numpy as np

from ipubuild.target.chip import Ints, physical, round_up, total_by

BARRIER = 600
CONTROLS = 3  # Instructions for each received fragment, one a cycle.
PAIRABLE_WORDS = 128  # A shorter transfer is never paired.


def pairable(words: Ints, offsets: Ints) -> Ints:
    """Whether a transfer to whole pairs of tiles is paired. `offsets` is the bitwise or of its addresses."""
    able: Ints = (words >= PAIRABLE_WORDS) & (words % 2 == 0) & (offsets % 8 == 0)
    return able


def duration(words: Ints, paired: Ints | bool = False) -> Ints:
    """The cycles for which a transfer holds its lanes."""
    cycles: Ints = np.maximum(np.where(paired, words // 2, words), CONTROLS)
    return cycles


def latency(receivers: Ints) -> Ints:
    cycles: Ints = 52 + 2 * (physical(receivers) // 64)
    return cycles


def table_bytes(tiles: int, senders: Ints, words: Ints, receivers: Ints, continues: Ints | bool) -> Ints:
    """Each tile's table for one phase.

    A receive that `continues` from the last one's end needs no address.
    """
    sends = total_by(senders, 8 + 4 * (words > 64), tiles)
    entries: Ints = sends + total_by(receivers, np.where(continues, 8, 12), tiles)
    return round_up(8 + entries, 8)
