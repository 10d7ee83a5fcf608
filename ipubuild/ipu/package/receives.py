"""What each tile sends and receives in a phase. A package stores a multicast once, for its whole audience."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.program import Phase, Transfers


@frozen
class Sends:
    """Sorted by tile, then time."""

    tile: Ints
    time: Ints
    address: Ints
    words: Ints
    stride: Ints
    paired: Ints


@frozen
class Receives:
    """Sorted by tile, then time. Each listens to what `source` starts to send at `time`."""

    tile: Ints
    time: Ints
    address: Ints
    words: Ints
    source: Ints


def sends(phase: Phase) -> Sends:
    tables = [
        (each.sender, each.time, each.sources, each.words, np.full(len(each.time), each.stride), each.paired)
        for each in phase.transfers
    ]
    return Sends(*by_tile(tables))


def receives(phase: Phase) -> Receives:
    """This has several times the rows of the phase. Checks and costs work on `runs` instead."""
    tables = [
        heard(each, each.audience, each.time, each.destinations, each.words, each.sender)
        for each in phase.transfers
    ]
    return Receives(*by_tile(tables))


def runs(transfers: Transfers, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Orders the sends by audience and `start`, and marks those that start where the one before stops."""
    audience = transfers.audience.astype(np.int64) << 32
    order = np.argsort(starts := audience | start)
    return order, np.append(False, starts[order[1:]] == (audience | stop)[order[:-1]])


def ends_of_runs(order: Ints, joined: Ints) -> tuple[Ints, Ints]:
    """The first and the last send of each run."""
    return order[~joined], order[~np.roll(joined, -1)]


def heard(transfers: Transfers, audience: Ints, *columns: Ints) -> tuple[Ints, ...]:
    """Repeats each row for every tile of its audience, with that tile as the first column."""
    width = transfers.receivers.shape[1]
    return transfers.receivers[audience].ravel(), *(column.repeat(width) for column in columns)


def by_tile(tables: Sequence[tuple[Ints, ...]]) -> list[Ints]:
    """Joins tables, and sorts their rows by the first two columns."""
    columns = [np.concatenate(parts) for parts in zip(*tables, strict=True)]
    order = np.argsort(columns[0].astype(np.int64) << 32 | columns[1])
    return [column[order] for column in columns]
