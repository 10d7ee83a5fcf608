"""Turns an exchange phase into tables of moves."""

from collections.abc import Callable, Sequence

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.package.program import Phase, Transfers
from ipubuild.ipu.package.receives import ends_of_runs, heard, runs
from ipubuild.ipu.sim.native import Library
from ipubuild.ipu.sim.sandbox import Sandbox, locate
from ipubuild.ipu.sim.work import Work

_MOVE_BYTES = 64  # What a move costs besides its own bytes.
_MOST_GROUPS = 1024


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


class MoveStep(Work):
    def __init__(self, sandbox: Sandbox, site: str, moves: Moves) -> None:
        table = moves.table
        firsts = np.arange(0, len(table), len(table) if moves.is_ordered else 1 + len(table) // _MOST_GROUPS)
        sizes = np.add.reduceat(table[:, 3] + _MOVE_BYTES, firsts, dtype=np.int64)
        super().__init__(sandbox, f"the exchange {site}", table, firsts, sizes)
        self._loop = sandbox.loop()
        self._copy, self._start = sandbox.reserve(table.shape)

    def in_sandbox(self, first: int, end: int, iteration: int, thread: int) -> None:
        self._copy[first:end] = self.table[first:end]
        size = self.table[0].nbytes
        self._loop(self._start + first * size, self._start + end * size, iteration, thread)

    def function(self, library: Library) -> Callable[..., int]:
        return library.move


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
