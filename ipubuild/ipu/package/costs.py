"""Cycles and memory, counted from a program's tables alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ipubuild.ipu.chip import chip, exchange, formulas
from ipubuild.ipu.chip.chip import Ints, total_by
from ipubuild.ipu.package.parallel import on_every_core
from ipubuild.ipu.package.program import Block, Calls, Phase, Program
from ipubuild.ipu.package.receives import by_tile, ends_of_runs, heard, runs


def timeline(program: Program) -> Iterator[tuple[Block, Calls | Phase, int]]:
    """Each step with the cycles that it adds to the slowest tile's clock, over all its iterations."""
    clocks = np.zeros(program.tiles, np.int64)
    for block in program.blocks:
        steps = [step for step in block.steps if isinstance(step, Calls | Phase)]
        added = np.zeros(len(steps), np.int64)
        lengths = [phase_cycles(step) if isinstance(step, Phase) else 0 for step in steps]
        work = [_work(step, program.tiles, 0) if isinstance(step, Calls) else clocks for step in steps]
        for iteration in range(block.count):
            for index, step in enumerate(steps):
                before = clocks.max()
                if isinstance(step, Phase):
                    clocks[:] = before + lengths[index]
                else:
                    clocks += _work(step, program.tiles, iteration) if any(step.strides) else work[index]
                added[index] += clocks.max() - before
        yield from ((block, step, int(total)) for step, total in zip(steps, added, strict=True))


def modelled_cycles(program: Program) -> int:
    return sum(total for _, _, total in timeline(program))


def phase_cycles(phase: Phase) -> int:
    """From the last tile's arrival at the barrier to the last word's arrival.

    A package from an earlier release may book its transfers closer than their price, so no phase is taken to
    be shorter than its busiest lane.
    """
    latencies, last = exchange.latency(np.arange(chip.TILES)), 0
    sending, receiving = np.zeros((2, chip.TILES), np.int64)
    for each in phase.transfers:
        prices = exchange.price(each.words, each.paired).astype(np.int32)
        last = max(
            last, int((each.time + prices + latencies[each.receivers].max(axis=1)[each.audience]).max())
        )
        sending += total_by(each.sender, prices, chip.TILES)
        receiving[each.receivers] += total_by(each.audience, prices, len(each.receivers))[:, None]
    busiest = max(sending.max() + latencies.min(), (receiving + latencies)[receiving > 0].max())
    return exchange.BARRIER + max(last, int(busiest))


def table_usage(step: Calls | Phase, tiles: int) -> Ints:
    """Three rows, each by tile: exchange table bytes, fragments, and bytes of calls."""
    usage = np.zeros((3, tiles), np.int64)
    if isinstance(step, Calls):
        usage[2] = total_by(step.tile, step.kernel.call_bytes, tiles)
        return usage
    senders = np.concatenate([each.sender for each in step.transfers])
    words = np.concatenate([each.words for each in step.transfers])
    received = sum(exchange.received(each.receivers, each.audience, tiles) for each in step.transfers)
    usage[0] = exchange.table_bytes(tiles, senders, words, received, _continuing(step, tiles))
    usage[1] = total_by(senders, 1, tiles) + received
    return usage


def _continuing(phase: Phase, tiles: int) -> Ints:
    """How many of each tile's receives start at the address where its last one ended.

    Nothing comes between sends that an audience hears back to back, so those are counted once for it.
    """
    counts, tables = np.zeros(tiles, np.int64), []
    for each in phase.transfers:
        start = each.destinations
        stop = start + each.sizes
        order, joined = runs(each, each.time, each.ends)
        continues = order[1:][joined[1:] & (start[order[1:]] == stop[order[:-1]])]
        counts += exchange.received(each.receivers, each.audience[continues], tiles)
        first, last = ends_of_runs(order, joined)
        tables.append(heard(each, each.audience[first], each.time[first], start[first], stop[last]))
    tile, _, start, stop = by_tile(tables)
    return counts + total_by(tile[1:], (tile[1:] == tile[:-1]) & (start[1:] == stop[:-1]), tiles)


def total_table_usage(program: Program) -> Ints:
    steps = [step for step in program.steps if isinstance(step, Calls | Phase)]
    return sum(
        on_every_core(partial(table_usage, tiles=program.tiles), steps),
        np.zeros((3, program.tiles), np.int64),
    )


def reserved(program: Program) -> dict[str, range]:
    """The addresses that every tile sets aside, however few of them it uses."""
    return {
        "runtime": range(chip.BASE, chip.APERTURE),
        "runtime state": range(chip.APERTURE_END, chip.DATA_START),
        "code": range(program.code_address, program.table_address),
        "tables": range(program.table_address, program.table_end),
    }


def memory(program: Program) -> Ints:
    """Bytes taken by step and tile: buffers, and all that is reserved."""
    changes = np.zeros((len(program.steps) + 1, program.tiles), np.int64)
    changes[0] = sum(map(len, reserved(program).values()))
    for symbol in program.symbols:
        changes[symbol.first, symbol.tile] += symbol.size
        changes[symbol.last + 1, symbol.tile] -= symbol.size
    return np.cumsum(changes[:-1], axis=0)


def _work(calls: Calls, tiles: int, iteration: int) -> Ints:
    addresses = calls.addresses + iteration * np.array(calls.strides)
    return total_by(calls.tile, formulas.priced(calls.kernel, calls.arguments, addresses), tiles)
