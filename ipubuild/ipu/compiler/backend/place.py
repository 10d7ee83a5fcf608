"""The place stage: one address for each buffer, the same on all its tiles.

Code and tables take whole elements at the start of executable memory. Parameters fill what follows from
below, and other buffers share the rest, and the host aperture, by lifetime.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from ipubuild.ipu.chip import chip
from ipubuild.ipu.chip.chip import Ints, round_up
from ipubuild.ipu.compiler.backend.constraints import Constraints, constraints_of
from ipubuild.ipu.compiler.backend.placement import Placement, Slot
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.compiler.low.ir import Buffer, Calls, Low
from ipubuild.ipu.package.program import LASTING


def place(low: Low, code_elements: int) -> Placement:
    table_address = chip.CODE_START + code_elements * chip.ELEMENT
    table_end = table_address + round_up(low.table_bytes + chip.FETCH_AHEAD, chip.ELEMENT)
    rules = constraints_of(low)
    if table_end > chip.INTERLEAVED:
        raise _tables_too_large(low, table_address)

    def span(name: str) -> int:
        return rules.lives[name][1] - rules.lives[name][0] + 1

    def size(name: str) -> int:
        return low.buffers[name].size

    orders: list[Callable[[str], tuple[int, int]]] = [
        lambda name: (low.buffers[name].role not in LASTING, -size(name)),
        lambda name: (low.buffers[name].role not in LASTING, -size(name) * span(name)),
        lambda name: (-span(name), -size(name)),
    ]
    failures = []
    for order in orders:
        try:
            addresses = _first_fit(low, rules, sorted(rules.names, key=order), table_end)
        except NoRoom as failure:
            failures.append(failure)
            continue
        slots = {name: Slot(addresses[name], *rules.lives[name]) for name in rules.names}
        return Placement(chip.CODE_START, table_address, table_end, slots)
    raise failures[0]


def _first_fit(low: Low, rules: Constraints, order: list[str], table_end: int) -> dict[str, int]:
    index = {name: position for position, name in enumerate(rules.names)}
    ranges = np.zeros((2, len(order)), np.int64)  # Empty until placed.
    for name in order:
        buffer, me = low.buffers[name], index[name]
        size = buffer.size
        fixed = [(chip.APERTURE_END, chip.DATA_START), (chip.CODE_START, table_end)]
        if buffer.role != "transient":
            fixed.append((chip.APERTURE, chip.APERTURE_END))
        taken: list[Any] = [
            np.transpose(fixed),
            ranges[:, rules.together[me]],
            chip.element_span(*ranges[:, rules.apart[me]]),
        ]
        starts, stops = _holes(np.concatenate(taken, axis=1))
        lowest = round_up(starts, buffer.alignment)
        highest = (stops - size) // buffer.alignment * buffer.alignment
        fits = np.flatnonzero(lowest <= highest)
        if not len(fits):
            raise _no_room(low, rules, name, table_end, int((stops - starts).max(initial=0)))
        address = highest[fits[-1]] if name in rules.streamed else lowest[fits[0]]
        ranges[:, me] = address, address + size
    return {name: int(ranges[0, me]) for name, me in index.items()}


def _holes(taken: Ints) -> tuple[Ints, Ints]:
    starts, stops = taken[:, np.argsort(taken[0], kind="stable")]
    free_from = np.maximum.accumulate(np.concatenate([[chip.APERTURE], stops]))
    free_to = np.minimum(np.append(starts, chip.LOAD_LIMIT), chip.LOAD_LIMIT)
    return free_from[free_to > free_from], free_to[free_to > free_from]


def _no_room(low: Low, rules: Constraints, name: str, table_end: int, hole: int) -> NoRoom:
    """The buffer that found no hole is seldom the cause, so this describes its fullest tile and moment."""
    first, last = rules.lives[name]
    load = np.zeros((last - first + 1, low.tiles), np.int64)
    for other, buffer in low.buffers.items():
        start, stop = (max(0, edge - first) for edge in (rules.lives[other][0], rules.lives[other][1] + 1))
        load[start:stop, buffer.tiles] += buffer.size
    failed = low.buffers[name]
    moment, owner = np.unravel_index(load[:, failed.tiles].argmax(), (len(load), len(failed.tiles)))
    tile = int(failed.tiles[owner])

    def share(other: str, buffer: Buffer) -> int:
        here = rules.lives[other][0] <= first + moment <= rules.lives[other][1] and tile in buffer.tiles
        return buffer.size if here else 0

    shares = {other: share(other, buffer) for other, buffer in sorted(low.buffers.items())}
    below_code = chip.CODE_START - chip.DATA_START + chip.APERTURE_END - chip.APERTURE
    available = below_code + chip.LOAD_LIMIT - table_end
    detail = f"{name} takes {failed.size:,} B in one piece, and the largest hole is {hole:,} B."
    needed = int(load[moment, tile])
    return NoRoom(Shortage("values", failed.operation, tile, needed, available, detail, shares))


def _tables_too_large(low: Low, table_address: int) -> NoRoom:
    counts: Counter[tuple[str, int]] = Counter()
    for step in low.steps:
        if isinstance(step, Calls):
            calls = np.bincount(step.tile)
            counts[low.buffers[step.buffers[-1]].operation, int(calls.argmax())] += int(calls.max())
    operation, tile = max(counts, key=counts.__getitem__)
    detail = "That is its tables of calls and transfers, which must lie in executable memory."
    available = max(0, chip.INTERLEAVED - table_address)
    return NoRoom(Shortage("tables", operation, tile, low.table_bytes, available, detail))
