"""Turns the transfers of one exchange into timed tables."""

from collections.abc import Sequence

import numpy as np
from attrs import define, field
from blake3 import blake3

from ipubuild import codec
from ipubuild.compiler.backend.placement import Placement
from ipubuild.compiler.backend.timing import book
from ipubuild.compiler.low.ir import Exchange, Transfers
from ipubuild.package import program as final
from ipubuild.target.chip import WORD, Ints
from ipubuild.target.exchange import duration, pairable, whole_pairs

Times = dict[str, list[Ints]]


@define
class Bookings:
    """Start times for each phase, by the digest of all that they depend on. No address is among that."""

    earlier: Times = field(factory=dict)
    used: Times = field(factory=dict)

    def times(self, copies: Sequence[Transfers], paired: Sequence[Ints], tiles: int) -> list[Ints]:
        lanes = [(copy.receivers, copy.sender, copy.audience, copy.words) for copy in copies]
        key = blake3(codec.encode([lanes, list(paired), tiles])).hexdigest()
        if key not in self.used:
            self.used[key] = self.earlier.get(key) or _book(copies, paired, tiles)
        return self.used[key]


def schedule_phase(step: Exchange, tiles: int, placement: Placement, bookings: Bookings) -> final.Phase:
    paired = [_pairable(copy, tiles) for copy in step.copies]
    times = bookings.times(step.copies, paired, tiles)
    tables = (
        final.Transfers(
            placement.slots[copy.source].address,
            placement.slots[copy.destination].address,
            copy.stride,
            copy.receivers,
            copy.sender,
            copy.audience,
            time,
            _narrowed(copy.source_offset // WORD),
            _narrowed(copy.destination_offset // WORD),
            copy.words,
            is_paired,
        )
        for copy, time, is_paired in zip(step.copies, times, paired, strict=True)
    )
    return final.Phase(step.site, tuple(tables))


def _narrowed(column: Ints) -> Ints:
    """In 16 bits if they will do, since these columns are most of a program."""
    return column.astype(np.int16 if column.max() < 1 << 15 else np.int32)


def _book(copies: Sequence[Transfers], paired: Sequence[Ints], tiles: int) -> list[Ints]:
    sender_free_at, receiver_free_at = np.zeros((2, tiles), np.int64)
    unicasts = {index: copy for index, copy in enumerate(copies) if copy.receivers.shape[1] == 1}
    times = {}
    # A multicast needs all its receivers at once, so those go first, copy by copy, while lanes are in step.
    for index, copy in enumerate(copies):
        if index not in unicasts:
            free_at, lengths = (
                receiver_free_at[copy.receivers].max(axis=1),
                duration(copy.words, paired[index]),
            )
            times[index] = book(copy.sender, paired[index], copy.audience, lengths, sender_free_at, free_at)
            receiver_free_at[copy.receivers] = free_at[:, None]
    if unicasts:
        columns = [(copy.sender, copy.receivers[copy.audience, 0], copy.words) for copy in unicasts.values()]
        sender, receiver, words = map(np.concatenate, zip(*columns, strict=True))
        unpaired = np.zeros(len(sender), bool)
        together = book(sender, unpaired, receiver, duration(words), sender_free_at, receiver_free_at)
        edges = np.cumsum([len(copy.words) for copy in unicasts.values()])
        times |= dict(zip(unicasts, np.split(together, edges[:-1]), strict=True))
    return [_narrowed(times[index]) for index in range(len(copies))]


def _pairable(copy: Transfers, tiles: int) -> Ints:
    """Buffers are aligned to 8 bytes, so the offsets decide."""
    able = pairable(copy.words, copy.source_offset | copy.destination_offset)
    paired: Ints = whole_pairs(copy.receivers)[copy.audience] & able & (copy.sender ^ 1 < tiles)
    return paired
