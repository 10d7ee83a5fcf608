"""Refuses a well-formed program that the chip could not run."""

import numpy as np
from attrs import frozen

from ipubuild.errors import BuildError
from ipubuild.package.costs import matching_sends, total_table_usage
from ipubuild.package.program import Calls, Phase, Program, Receives
from ipubuild.target import chip, formulas
from ipubuild.target.chip import WORD, Ints, element_span
from ipubuild.target.exchange import duration
from ipubuild.target.formats import SCALES, matrix_bytes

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
    for name, scatter in program.weights.items():
        rows = _Rows(program, f"weights {name}", scatter.tile)
        rows.refuse(scatter.address + scatter.size > chip.LOAD_LIMIT, "a shard passes the loader's limit")
        rows.need_data("a shard", scatter.address, scatter.size, chip.ALIGNMENT, borrow=False)
    for block in program.blocks:
        for step in block.steps:
            if isinstance(step, Calls):
                for iteration in range(block.count if any(step.strides) else 1):
                    _calls(program, step, iteration)
            elif isinstance(step, Phase):
                _phase(program, step, block.count)
            else:
                sizes = matrix_bytes(step.rows.astype(np.int64), step.columns.astype(np.int64), "fp16")
                rows = _Rows(program, step.name, step.tile)
                rows.need_data("a shard", step.address, sizes, chip.ALIGNMENT, borrow=False)


def check_code(room: int, code_bytes: int) -> None:
    if code_bytes + chip.FETCH_AHEAD > room:
        raise BuildError(f"Refused: {code_bytes:,} B of code run into the tables.")


def _support(program: Program) -> None:
    start, middle, end = program.code_address, program.table_address, program.table_end
    if start < chip.CODE_START or end > chip.INTERLEAVED or start % chip.ELEMENT or end % chip.ELEMENT:
        raise BuildError("Refused: code and tables must take whole elements of executable memory.")
    tables, fragments, calls = total_table_usage(program)
    rows = _Rows(program, "tables", np.arange(program.tiles))
    rows.refuse(fragments > chip.TABLE_FRAGMENTS, f"more than {chip.TABLE_FRAGMENTS:,} fragments")
    rows.refuse(tables > chip.TABLE_BYTES, f"more than {chip.TABLE_BYTES:,} B of exchange tables")
    rows.refuse(middle + tables + calls + chip.FETCH_AHEAD > end, "they outgrow their reserved memory")


def _calls(program: Program, calls: Calls, iteration: int) -> None:
    rows, kind = _Rows(program, calls.site, calls.tile), calls.kernel.kind
    for (_, of_type), argument in zip(calls.kernel.arguments, calls.arguments.T, strict=True):
        if allowed := _ARGUMENTS.get(of_type):
            rows.refuse(
                (argument < allowed.start) | (argument >= allowed.stop), f"a {of_type} is out of range"
            )
    if kind == "copy":
        size, count, *strides = calls.arguments.T
        rows.refuse((count > 1) & ((strides[0] < 0) | (strides[1] < size)), "a copy's rows overlap")
        rows.refuse((size | strides[0] | strides[1]) % 2 != 0, "a copy is not of whole halfwords")
    starts = (calls.addresses + iteration * np.array(calls.strides)).T
    sizes = formulas.extents(calls.kernel, calls.arguments)
    rows.refuse(
        np.any([(size < 0) | (size > chip.END) for size in sizes], axis=0), "an operand leaves the tile"
    )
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
    sends, receives = phase.sends, phase.receives
    sent, heard = _Rows(program, phase.site, sends.tile), _Rows(program, phase.site, receives.tile)
    size, length = WORD * sends.words.astype(np.int32), duration(sends.words, sends.paired)
    sent.refuse(sends.words > chip.TRANSFER_WORDS, "a transfer is too long")
    sent.need_data("a send", sends.address, size, WORD)
    if sends.stride.any():
        sent.refuse(sends.stride % WORD != 0, "a send is misaligned")
        sent.need_data("a send", sends.address, size + (count - 1) * sends.stride.astype(np.int64), WORD)
    _lanes(sent, sends.time, length, "send")

    match = matching_sends(phase)
    unmatched = (sends.tile[match] != receives.source) | (sends.time[match] != receives.time)
    heard.refuse(unmatched | (sends.words[match] != receives.words), "a receive has no matching send")
    heard.need_data("a receive", receives.address, size[match], WORD)
    _lanes(heard, receives.time, length[match], "receive")
    _disjoint(heard, receives)

    back = np.flatnonzero(receives.tile == receives.source)
    for iteration in range(count if sends.stride.any() else 1):
        source = sends.address[match[back]] + iteration * sends.stride[match[back]]
        ends = (start + size[match[back]] for start in (source, receives.address[back]))
        shared = _share_element(source, next(ends), receives.address[back], next(ends))
        _Rows(program, phase.site, receives.tile[back]).refuse(
            shared, "a loopback stays in one memory element"
        )
    if sends.paired.any():
        _pairs(sent, heard, phase, match, length)


def _disjoint(heard: _Rows, receives: Receives) -> None:
    """Sorted by tile and address, each receive must end before the next one starts."""
    ordered = np.sort((receives.tile.astype(np.int64) << 24 | receives.address) << 16 | receives.words)
    start = ordered >> 16
    overlap = start[1:] < (start + WORD * (ordered & 0xFFFF))[:-1]
    _Rows(heard.program, heard.site, start >> 24).refuse(overlap, "two receives overlap")


def _pairs(sent: _Rows, heard: _Rows, phase: Phase, match: Ints, length: Ints) -> None:
    sends, paired = phase.sends, phase.sends.paired
    odd = ((sends.address | sends.stride) % 8 != 0) | (sends.words % 2 != 0)
    sent.refuse(paired & odd, "a paired send is misaligned")
    heard.refuse(paired[match] & (phase.receives.address % 8 != 0), "a paired receive is misaligned")
    listeners = (match * chip.TILES + heard.tile)[paired[match]]
    if not np.array_equal(np.sort(listeners), np.sort(listeners ^ 1)):
        alone = _Rows(heard.program, heard.site, listeners % chip.TILES)
        alone.refuse(~np.isin(listeners ^ 1, listeners), "a paired receive lacks its partner")
    tile = np.append(sends.tile, sends.tile[paired] ^ 1)
    time, length = (np.append(column, column[paired]) for column in (sends.time, length))
    order = np.lexsort([time, tile])
    _lanes(_Rows(sent.program, sent.site, tile[order]), time[order], length[order], "send")


def _lanes(rows: _Rows, time: Ints, length: Ints, lane: str) -> None:
    clock = (rows.tile.astype(np.int64) << 32) + time
    rows.refuse(clock[1:] < clock[:-1], f"the {lane} table is out of order")
    rows.refuse(clock[1:] < (clock + length)[:-1], f"two transfers are on its {lane} lane at one time")


def _share_element(start: Ints, stop: Ints, other_start: Ints, other_stop: Ints) -> Ints:
    low, high = element_span(start, stop)
    shared: Ints = (other_start < high) & (other_stop > low)
    return shared
