"""Cycles and memory, counted from a program's tables alone."""

from collections.abc import Iterator

import numpy as np

from ipubuild.package.program import Block, Calls, Phase, Program
from ipubuild.target import chip, exchange, formulas
from ipubuild.target.chip import Ints, total_by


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
    """From the last tile's arrival at the barrier to the last word's arrival."""
    sends, receives = phase.sends, phase.receives
    ends = sends.time + exchange.duration(sends.words, sends.paired)
    latencies = exchange.latency(np.arange(chip.TILES))[receives.tile]
    return exchange.BARRIER + int((ends[matching_sends(phase)] + latencies).max(initial=0))


def matching_sends(phase: Phase) -> Ints:
    """For each receive, the send that it names, or else a neighbouring one."""
    sends, receives = phase.sends, phase.receives
    known = sends.tile.astype(np.int64) << 32 | sends.time
    wanted = receives.source.astype(np.int64) << 32 | receives.time
    order, found = np.argsort(wanted), np.empty(len(wanted), np.intp)
    found[order] = np.searchsorted(known[:-1], wanted[order])  # Searching in order is several times quicker.
    return found


def table_usage(step: Calls | Phase, tiles: int) -> Ints:
    """Three rows, each by tile: exchange table bytes, fragments, and bytes of calls."""
    usage = np.zeros((3, tiles), np.int64)
    if isinstance(step, Calls):
        usage[2] = total_by(step.tile, step.kernel.call_bytes, tiles)
        return usage
    sends, receives = step.sends, step.receives
    continues = np.zeros(len(receives.tile), bool)
    continues[1:] = (
        receives.address[1:] == (receives.address + chip.WORD * receives.words.astype(np.int64))[:-1]
    )
    continues[1:] &= receives.tile[1:] == receives.tile[:-1]
    usage[0] = exchange.table_bytes(tiles, sends.tile, sends.words, receives.tile, continues)
    usage[1] = total_by(sends.tile, 1, tiles) + total_by(receives.tile, 1, tiles)
    return usage


def total_table_usage(program: Program) -> Ints:
    steps = [step for step in program.steps if isinstance(step, Calls | Phase)]
    return sum((table_usage(step, program.tiles) for step in steps), np.zeros((3, program.tiles), np.int64))


def memory(program: Program) -> Ints:
    """Bytes in use by step and tile: buffers, code and tables, and what the runtime keeps."""
    changes = np.zeros((len(program.steps) + 1, program.tiles), np.int64)
    runtime = chip.APERTURE - chip.BASE + chip.DATA_START - chip.APERTURE_END
    changes[0] = runtime + program.table_end - program.code_address
    for symbol in program.symbols:
        changes[symbol.first, symbol.tile] += symbol.size
        changes[symbol.last + 1, symbol.tile] -= symbol.size
    return np.cumsum(changes[:-1], axis=0)


def _work(calls: Calls, tiles: int, iteration: int) -> Ints:
    addresses = calls.addresses + iteration * np.array(calls.strides)
    return total_by(calls.tile, formulas.priced(calls.kernel, calls.arguments, addresses), tiles)
