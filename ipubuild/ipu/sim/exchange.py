"""Turns an exchange phase into tables of moves."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.program import Phase, Transfers
from ipubuild.ipu.package.receives import ends_of_runs, heard, runs
from ipubuild.ipu.sim.sandbox import Round, Sandbox, locate

_MOVE_BYTES = 64  # What a move costs besides its own bytes.


@frozen
class Moves:
    """A table for the loop `move`. Unless it `is_ordered`, its rows may run in any order."""

    table: Ints
    is_ordered: bool = False


def moves(phase: Phase, iterations: int) -> list[Moves]:
    """Each send goes to the first tile of its audience. The others then copy from that tile, in long runs."""
    if _may_send_what_it_receives(phase.transfers, iterations):
        return [Moves(_in_time_order(phase.transfers), is_ordered=True)]
    tables = (np.concatenate(parts) for parts in zip(*map(_by_audience, phase.transfers), strict=True))
    return [Moves(table) for table in tables if len(table)]


def prepare(sandbox: Sandbox, site: str, tables: Sequence[Moves]) -> Callable[[int], list[Round]]:
    """A function that gives the phase's rounds, for its loop's iteration."""
    loop, rounds = sandbox.loop(), []
    for each in tables:
        table, start = sandbox.put(each.table)
        parts = [(0, len(table))] if each.is_ordered else sandbox.threads.split(table[:, 3] + _MOVE_BYTES)
        row_bytes = table[0].nbytes
        rounds.append([(start + first * row_bytes, start + end * row_bytes) for first, end in parts])

    return lambda iteration: [
        Round(f"the exchange {site}", [partial(loop, *each, iteration) for each in ranges])
        for ranges in rounds
    ]


def _may_send_what_it_receives(transfers: Sequence[Transfers], iterations: int) -> bool:
    """Whether the span that a tile sends from in one table meets the span that it receives into in any."""
    written = [(each.destinations.min(), (each.destinations + each.sizes).max()) for each in transfers]
    for each in transfers:
        low = each.sources.min()
        high = int((each.sources + each.sizes).max()) + (iterations - 1) * each.stride
        for other, (start, stop) in zip(transfers, written, strict=True):
            if start < high and low < stop and np.isin(each.sender, other.receivers).any():
                return True
    return False


def _by_audience(each: Transfers) -> tuple[Ints, Ints]:
    starts, sizes, receivers = each.destinations, each.sizes, each.receivers
    order, joined = runs(each, starts, starts + sizes)
    landed = locate(receivers[each.audience, 0], starts)
    sends = _table(landed[order], locate(each.sender, each.sources)[order], each.stride, sizes[order])
    first, last = (column[:, None] for column in ends_of_runs(order, joined))
    others = locate(receivers[each.audience[first[:, 0]], 1:], starts[first])
    copies = _table(others, landed[first], 0, starts[last] + sizes[last] - starts[first])
    return sends, copies


def _in_time_order(transfers: Sequence[Transfers]) -> Ints:
    times, tables = [], []
    for each in transfers:
        columns = each.time, each.destinations, locate(each.sender, each.sources), each.sizes
        tile, time, address, source, size = heard(each, each.audience, *columns)
        times.append(time)
        tables.append(_table(locate(tile, address), source, each.stride, size))
    return np.concatenate(tables)[np.argsort(np.concatenate(times), kind="stable")]


def _table(destination: Ints, source: Ints, stride: int, size: Ints) -> Ints:
    columns = np.broadcast_arrays(destination, source, stride, size)
    return np.stack(columns, axis=-1, dtype=np.int32).reshape(-1, 4)
