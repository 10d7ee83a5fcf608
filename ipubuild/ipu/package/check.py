"""Refuses a well-formed program that the chip could not run."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip, formulas
from ipubuild.ipu.chip.chip import WORD, Ints, element_span
from ipubuild.ipu.chip.exchange import loops_back, whole_pairs
from ipubuild.ipu.chip.formats import SCALES, matrix_bytes
from ipubuild.ipu.package.costs import total_table_usage
from ipubuild.ipu.package.parallel import on_every_core
from ipubuild.ipu.package.program import Calls, Phase, Port, Program, Step, Symbol, Transfers
from ipubuild.ipu.package.receives import ends_of_runs, heard, runs

_ARGUMENTS = {"size": range(1, chip.TILE_BYTES + 1), "scale": SCALES}


@frozen
class _Rows:
    """Reports the first row of a table that breaks a rule."""

    program: Program
    site: str
    tile: Ints

    def refuse(self, broken: Ints | np.bool_, complaint: str) -> None:
        if broken.any():
            raise BuildError(f"Refused: {self.site}, tile {self.tile[broken.argmax()]}: {complaint}.")

    def need_data(self, what: str, start: Ints, size: Ints, alignment: int, *, borrow: bool = True) -> None:
        stop = start.astype(np.int64) + size
        self.refuse((start < chip.BASE) | (stop > chip.END), f"{what} leaves the tile")
        self.refuse(start % alignment != 0, f"{what} is misaligned")
        in_aperture = (start >= chip.APERTURE) & (stop <= chip.APERTURE_END) & borrow
        self.refuse((start < chip.DATA_START) & ~in_aperture, f"{what} is in the runtime's memory")
        in_code = (start < self.program.table_end) & (stop > self.program.code_address)
        self.refuse(in_code, f"{what} shares an element with code or tables")


def check(program: Program, code_bytes: int = 0) -> None:
    check_code(program.room().code, code_bytes)
    _support(program)
    for scatter in program.weights:
        rows = _Rows(program, f"weights {scatter.name}", scatter.tile)
        sizes = scatter.size.astype(np.int64) * scatter.count
        for iteration in range(len(scatter.arrays)):
            starts = scatter.address + np.int64(iteration * scatter.step)
            rows.refuse(starts + sizes > chip.LOAD_LIMIT, "a shard passes the loader's limit")
            rows.need_data("a shard", starts, sizes, chip.ALIGNMENT, borrow=False)
    for symbol in program.state:
        _state(program, symbol)
    counts = [block.count for block in program.blocks for _ in block.steps]
    on_every_core(partial(_step, program), program.steps, counts)


def check_code(room: int, code_bytes: int) -> None:
    if code_bytes + chip.FETCH_AHEAD > room:
        raise BuildError(f"Refused: {code_bytes:,} B of code run into the tables.")


def _step(program: Program, step: Step, count: int) -> None:
    if isinstance(step, Calls):
        for iteration in range(count if any(step.strides) else 1):
            _calls(program, step, iteration)
    elif isinstance(step, Phase):
        _phase(program, step, count)
    else:
        rows = _Rows(program, step.name, step.tile)
        rows.need_data("a shard", step.address, _shard_bytes(step), chip.ALIGNMENT, borrow=False)


def _support(program: Program) -> None:
    start, middle, end = program.code_address, program.table_address, program.table_end
    if start < chip.CODE_START or end > chip.INTERLEAVED or start % chip.ELEMENT or end % chip.ELEMENT:
        raise BuildError("Refused: code and tables must take whole elements of executable memory.")
    tables, fragments, calls = total_table_usage(program)
    rows = _Rows(program, "tables", np.arange(program.tiles))
    rows.refuse(fragments > chip.TABLE_FRAGMENTS, f"more than {chip.TABLE_FRAGMENTS:,} fragments")
    rows.refuse(tables > chip.TABLE_BYTES, f"more than {chip.TABLE_BYTES:,} B of exchange tables")
    rows.refuse(middle + tables + calls + chip.FETCH_AHEAD > end, "they outgrow their reserved memory")


def _state(program: Program, state: Symbol) -> None:
    """Only the program may write to it, and no other buffer may ever take its place."""
    start, stop = state.address, state.address + state.size
    rows, starts = _Rows(program, f"the state {state.name}", state.tile), np.full(len(state.tile), start)
    rows.need_data("it", starts, np.full(len(starts), state.size), chip.ALIGNMENT, borrow=False)
    rows.refuse(np.bool_(stop > chip.LOAD_LIMIT), "it passes the loader's limit")

    def keep_out(name: str, tiles: Ints, first: Ints | int, sizes: Ints | int) -> None:
        inside = np.broadcast_to((first < stop) & (first + sizes > start), tiles.shape)
        _Rows(program, rows.site, tiles).refuse(inside & np.isin(tiles, state.tile), f"{name} overlaps it")

    for other in program.symbols:
        if other is not state and other.address < stop and start < other.address + other.size:
            keep_out(other.name, other.tile, other.address, other.size)
    for each in program.weights:
        sizes = each.size.astype(np.int64) * each.count + (len(each.arrays) - 1) * each.step
        keep_out(each.name, each.tile, each.address, sizes)
    for port in (step for step in program.steps if isinstance(step, Port) and step.direction == "input"):
        keep_out(port.name, port.tile, port.address, _shard_bytes(port))


def _shard_bytes(port: Port) -> Ints:
    sizes: Ints = matrix_bytes(port.rows.astype(np.int64), port.columns.astype(np.int64), port.precision)
    return sizes


def _calls(program: Program, calls: Calls, iteration: int) -> None:
    rows, kind = _Rows(program, calls.site, calls.tile), calls.kernel.kind
    for (_, of_type), argument in zip(calls.kernel.arguments, calls.arguments.T, strict=True):
        if allowed := _ARGUMENTS.get(of_type):
            outside = (argument < allowed.start) | (argument >= allowed.stop)
            rows.refuse(outside, f"a {of_type} is out of range")
    if kind == "copy":
        size, count, *strides = calls.arguments.T
        rows.refuse((count > 1) & ((strides[0] < 0) | (strides[1] < size)), "a copy's rows overlap")
        rows.refuse((size | strides[0] | strides[1]) % 2 != 0, "a copy is not of whole halfwords")
    starts = (calls.addresses + iteration * np.array(calls.strides)).T
    sizes = formulas.extents(calls.kernel, calls.arguments)
    impossible = [(size < 0) | (size > chip.END) for size in sizes]
    rows.refuse(np.any(impossible, axis=0), "an operand leaves the tile")
    stops = starts + sizes
    for index, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        rows.need_data(f"operand {index}", start, size, 2 if kind == "copy" else chip.ALIGNMENT)
        if index >= len(calls.kernel.reads):
            shared = np.maximum(start, starts[:index]) < np.minimum(stops[index], stops[:index])
            rows.refuse(shared.any(axis=0), "a result overlaps another operand")
    if kind == "gemm":
        shared = _share_element(starts[0], stops[0], starts[2], stops[2])
        rows.refuse(shared, "a GEMM's output and left operand share a memory element")


def _phase(program: Program, phase: Phase, count: int) -> None:
    sending, hearing, writing = [], [], []
    for each in phase.transfers:
        _transfers(program, phase.site, each, count)
        ends, paired, destinations = each.ends, each.paired, each.destinations
        sending.append((each.sender, each.time, ends))
        sending.append((each.sender[paired] ^ 1, each.time[paired], ends[paired]))
        hearing.append(_heard_in_runs(each, each.time, ends))
        writing.append(_heard_in_runs(each, destinations, destinations + each.sizes))
    _disjoint(program, phase.site, sending, "two transfers are on its send lane at one time")
    _disjoint(program, phase.site, hearing, "two transfers are on its receive lane at one time")
    _disjoint(program, phase.site, writing, "two receives overlap")


def _transfers(program: Program, site: str, each: Transfers, count: int) -> None:
    sources, destinations, sizes, paired = each.sources, each.destinations, each.sizes, each.paired
    sent, got = _Rows(program, site, each.sender), _Rows(program, site, each.receivers[each.audience, 0])
    sent.refuse(each.words > chip.TRANSFER_WORDS, "a transfer is too long")
    sent.refuse(np.bool_(each.stride % WORD), "a send is misaligned")
    sent.need_data("a send", sources, sizes + np.int64((count - 1) * each.stride), WORD)
    got.need_data("a receive", destinations, sizes, WORD)
    if paired.any():
        sent.refuse(paired & ((sources | each.stride | sizes) % 8 != 0), "a paired send is misaligned")
        got.refuse(paired & (destinations % 8 != 0), "a paired receive is misaligned")
        got.refuse(paired & ~whole_pairs(each.receivers)[each.audience], "a paired receive lacks its partner")
    back = np.flatnonzero(loops_back(each.sender, each.receivers, each.audience))
    moves = each.stride * np.arange(count if each.stride else 1)
    source, destination, size = sources[back], destinations[back], sizes[back]
    for move in moves:
        shared = _share_element(source + move, source + move + size, destination, destination + size)
        _Rows(program, site, each.sender[back]).refuse(shared, "a loopback stays in one memory element")


def _heard_in_runs(transfers: Transfers, start: Ints, stop: Ints) -> tuple[Ints, ...]:
    """Each tile's ranges. Those that adjoin are merged first, once for their audience."""
    first, last = ends_of_runs(*runs(transfers, start, stop))
    return heard(transfers, transfers.audience[first], start[first], stop[last])


def _disjoint(program: Program, site: str, ranges: Sequence[tuple[Ints, ...]], complaint: str) -> None:
    """Each table has a tile, a start and a stop. A tile's nth stop may not come after its next start."""
    tile, start, stop = (np.concatenate(parts) for parts in zip(*ranges, strict=True))
    starts, stops = (np.sort(tile.astype(np.int64) << 32 | edge) for edge in (start, stop))
    _Rows(program, site, starts >> 32).refuse(starts[1:] < stops[:-1], complaint)


def _share_element(start: Ints, stop: Ints, other_start: Ints, other_stop: Ints) -> Ints:
    low, high = element_span(start, stop)
    shared: Ints = (other_start < high) & (other_stop > low)
    return shared
