"""Turns the transfers of one exchange into timed send and receive tables."""

from collections.abc import Sequence

import numpy as np

from ipubuild.compiler.backend.placement import Placement
from ipubuild.compiler.backend.timing import book
from ipubuild.compiler.low.ir import Exchange, Low, Transfers
from ipubuild.package.program import Phase, Receives, Sends
from ipubuild.target.chip import Ints
from ipubuild.target.exchange import duration, pairable


def schedule_phase(step: Exchange, low: Low, placement: Placement) -> Phase:
    sender_free_at, receiver_free_at = np.zeros((2, low.tiles), np.int64)
    multicasts = [copy for copy in step.copies if copy.receivers.shape[1] > 1]
    unicasts = [copy for copy in step.copies if copy.receivers.shape[1] == 1]
    timed: list[tuple[Transfers, Ints, Ints]] = []
    # A multicast needs all its receivers at once, so those go first, copy by copy, while lanes are in step.
    for copy in multicasts:
        paired = _pairable(copy, low.tiles)
        audience_free_at = receiver_free_at[copy.receivers].max(axis=1)
        times = book(
            copy.sender, paired, copy.audience, duration(copy.words, paired), sender_free_at, audience_free_at
        )
        receiver_free_at[copy.receivers] = audience_free_at[:, None]
        timed.append((copy, times, paired))
    if unicasts:
        columns = [(copy.sender, copy.receivers[copy.audience, 0], copy.words) for copy in unicasts]
        sender, receiver, words = map(np.concatenate, zip(*columns, strict=True))
        times = book(
            sender, np.zeros(len(sender), bool), receiver, duration(words), sender_free_at, receiver_free_at
        )
        parts = np.split(times, np.cumsum([len(copy.words) for copy in unicasts[:-1]], dtype=int))
        timed += [(copy, part, np.zeros(len(part), bool)) for copy, part in zip(unicasts, parts, strict=True)]

    sends, receives = [], []
    for copy, times, paired in timed:
        source, destination = (placement.slots[name].address for name in (copy.source, copy.destination))
        stride = np.full(len(times), copy.stride, np.int32)
        sends.append((copy.sender, times, source + copy.source_offset, copy.words, stride, paired))
        heard = (times, destination + copy.destination_offset, copy.words, copy.sender)
        copies = copy.receivers.shape[1]
        receives.append((copy.receivers[copy.audience].ravel(), *(column.repeat(copies) for column in heard)))
    return Phase(step.site, Sends(*_by_tile_and_time(sends)), Receives(*_by_tile_and_time(receives)))


def _pairable(copy: Transfers, tiles: int) -> Ints:
    """Buffers are aligned to 8 bytes, so the offsets decide."""
    whole_pairs = (np.sort(copy.receivers, axis=1) == np.sort(copy.receivers ^ 1, axis=1)).all(axis=1)
    able = pairable(copy.words, copy.source_offset | copy.destination_offset)
    paired: Ints = whole_pairs[copy.audience] & able & (copy.sender ^ 1 < tiles)
    return paired


def _by_tile_and_time(tables: Sequence[tuple[Ints, ...]]) -> list[Ints]:
    columns = [np.concatenate(parts) for parts in zip(*tables, strict=True)]
    order = np.argsort(columns[0].astype(np.int64) << 32 | columns[1])
    return [column[order] for column in columns]
