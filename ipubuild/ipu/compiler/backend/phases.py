"""Turns the transfers of one exchange into timed tables."""

from collections.abc import Sequence

import numpy as np
from attrs import define, field
from blake3 import blake3

from ipubuild.core import codec
from ipubuild.ipu.chip.chip import WORD, Ints
from ipubuild.ipu.chip.exchange import pairable, price, whole_pairs
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.backend.timing import book
from ipubuild.ipu.compiler.low.ir import Exchange, Transfers
from ipubuild.ipu.package import program as final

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
            copy.site,
        )
        for copy, time, is_paired in zip(step.copies, times, paired, strict=True)
    )
    return final.Phase(step.site, tuple(tables))


def _narrowed(column: Ints) -> Ints:
    """In 16 bits if they will do, since these columns are most of a program."""
    return column.astype(np.int16 if column.max() < 1 << 15 else np.int32)


def _book(copies: Sequence[Transfers], paired: Sequence[Ints], tiles: int) -> list[Ints]:
    sender_free_at, receiver_free_at = np.zeros((2, tiles), np.int64)
    times: dict[int, Ints] = {}
    for wave in _waves(copies):
        members = [copies[index] for index in wave]
        is_paired = np.concatenate([paired[index] for index in wave])
        # An audience is known by its first tile.
        audience = np.concatenate([copy.receivers[copy.audience, 0] for copy in members])
        sender = np.concatenate([copy.sender for copy in members])
        cycles = price(np.concatenate([copy.words for copy in members]), is_paired)
        for copy in members:
            receiver_free_at[copy.receivers[:, 0]] = receiver_free_at[copy.receivers].max(axis=1)
        starts = book(sender, is_paired, audience, cycles, sender_free_at, receiver_free_at)
        for copy in members:
            receiver_free_at[copy.receivers] = receiver_free_at[copy.receivers[:, :1]]
        edges = np.cumsum([len(copy.words) for copy in members])
        times |= dict(zip(wave, np.split(starts, edges[:-1]), strict=True))
    return [_narrowed(times[index]) for index in range(len(copies))]


def _waves(copies: Sequence[Transfers]) -> list[list[int]]:
    """The copies that are booked together: multicasts to different tiles, and then all the unicasts.

    A multicast needs all its receivers at once, so those go first, while lanes are in step.
    """
    waves: list[tuple[list[int], set[int]]] = []
    for index, copy in enumerate(copies):
        if copy.receivers.shape[1] > 1:
            tiles = {*copy.receivers.ravel().tolist()}
            if not (apart := [wave for wave in waves if not wave[1] & tiles]):
                waves += (apart := [([], set())])
            apart[0][0].append(index)
            apart[0][1].update(tiles)
    unicasts = [index for index, copy in enumerate(copies) if copy.receivers.shape[1] == 1]
    return [wave for wave in (*(members for members, _ in waves), unicasts) if wave]


def _pairable(copy: Transfers, tiles: int) -> Ints:
    """Buffers are aligned to 8 bytes, so the offsets decide."""
    able = pairable(copy.words, copy.source_offset | copy.destination_offset)
    return whole_pairs(copy.receivers)[copy.audience] & able & (copy.sender ^ 1 < tiles)
