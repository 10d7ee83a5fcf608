"""What transfers cost in time and in table space."""

import numpy as np

from ipubuild.ipu.chip.chip import Ints, physical, round_up, total_by

BARRIER = 600
CONTROLS = 3  # Instructions for each received fragment, one a cycle.
# No transfer costs less than one panel's row of 32 bytes: its 8 words, and the 14 cycles that a strided copy
# takes for such a row. Nobody has shown that the chip keeps up with shorter ones at full rate.
SMALLEST_PRICE = 8 + 14
PAIRABLE_WORDS = 128  # A shorter transfer is never paired.


def pairable(words: Ints, offsets: Ints) -> Ints:
    """Whether a transfer to whole pairs of tiles is paired. `offsets` is the bitwise or of its addresses."""
    able: Ints = (words >= PAIRABLE_WORDS) & (words % 2 == 0) & (offsets % 8 == 0)
    return able


def duration(words: Ints, paired: Ints | bool = False) -> Ints:
    """The cycles for which a transfer has words on its lanes. No other may have any there meanwhile."""
    return np.maximum(np.where(paired, words // 2, words), CONTROLS)


def price(words: Ints, paired: Ints | bool = False) -> Ints:
    """The cycles for which a transfer is booked and charged."""
    return np.maximum(duration(words, paired), SMALLEST_PRICE)


def latency(receivers: Ints) -> Ints:
    cycles: Ints = 52 + 2 * (physical(receivers) // 64)
    return cycles


def received(receivers: Ints, audience: Ints, tiles: int) -> Ints:
    """How many of these sends each tile hears. `receivers` has a row of tiles for each audience."""
    counts = np.bincount(audience, minlength=len(receivers))
    return total_by(receivers.ravel(), counts.repeat(receivers.shape[1]), tiles)


def loops_back(senders: Ints, receivers: Ints, audience: Ints) -> Ints:
    """Whether each send is also heard by its sender."""
    heard: Ints = (receivers[audience] == senders[:, None]).any(axis=1)
    return heard


def whole_pairs(receivers: Ints) -> Ints:
    """Whether each audience has the partner of all its tiles."""
    whole: Ints = (np.sort(receivers, axis=1) == np.sort(receivers ^ 1, axis=1)).all(axis=1)
    return whole


def table_bytes(tiles: int, senders: Ints, words: Ints, receives: Ints | int, continuing: Ints | int) -> Ints:
    """Each tile's table for one phase, given how many `receives` it has.

    Those that are `continuing` from the last one's end need no address.
    """
    entries: Ints = total_by(senders, 8 + 4 * (words > 64), tiles) + 12 * receives - 4 * continuing
    return round_up(8 + entries, 8)
