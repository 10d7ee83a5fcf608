"""Checks that a package's tables are well formed, so that other code can index by them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np
from attrs import asdict

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.chip import chip, formulas, kernels
from ipubuild.ipu.chip.calls import ArgumentType, Kernel
from ipubuild.ipu.chip.formats import DTYPES, matrix_bytes
from ipubuild.ipu.package import steps as host_steps
from ipubuild.ipu.package.operations import Operation
from ipubuild.ipu.package.program import Calls, Phase, Port, Program, Scatter, Transfers

MAX_STEPS = 10_000
MAX_ITERATIONS = 4096
MAX_AXES = 32
MAX_FIELDS = 64  # Operands and arguments of one kernel.
MAX_RUN_STEPS = 1_000_000  # With loops unrolled.
_RANGES = {
    "address": (0, 1 << 24),
    "source_offset": (0, 1 << 22),
    "destination_offset": (0, 1 << 22),
    "words": (1, 1 << 15),
    "count": (1, 1 << 15),
    "paired": (0, 2),
    "arguments": (-(1 << 31), 1 << 31),
}


def check_form(program: Program) -> None:
    _require(1 <= program.tiles <= chip.TILES, f"it has {program.tiles} tiles, and the chip has {chip.TILES}")
    edges = [0, program.code_address, program.table_address, program.table_end, chip.END]
    _require(edges == sorted(edges), "its code and tables are out of order")
    counts = [block.count for block in program.blocks]
    _require(all(1 <= count <= MAX_ITERATIONS for count in counts), "a loop's count is out of range")
    steps = len(program.steps)
    unrolled = sum(block.count * max(1, len(block.steps)) for block in program.blocks)
    limits = f"The limits are {MAX_STEPS:,} and {MAX_RUN_STEPS:,}"
    sound = 0 < steps <= MAX_STEPS and unrolled <= MAX_RUN_STEPS
    _require(sound, f"it has {steps:,} steps and runs {unrolled:,}. {limits}")
    _require(program.results, "it has no output")
    names = [step.name if isinstance(step, Port) else step.site for step in program.steps]
    names += [name for each in program.weights for name, _ in each.arrays]
    for parts in program.weights, program.blocks, program.symbols, program.host.inputs, program.host.steps:
        names += [each.name for each in parts]
    names += [each.site for step in program.steps if isinstance(step, Phase) for each in step.transfers]
    for block in program.blocks:
        for port in (step for step in block.steps if isinstance(step, Port) and step.arrays):
            sound = len(port.arrays) == block.count and (port.direction == "output" or all(port.arrays))
            _require(sound, f"{port.name} does not have an array for each iteration")
            names += port.arrays
    ending = program.host.ending
    _names([*names, *(each.name for each in ending.steps), *dict(ending.outputs)])
    for step in program.steps:
        if isinstance(step, Phase):
            _require(step.transfers, f"{step.site} has no transfers")
            for transfers in step.transfers:
                _transfers(step.site, transfers, program.tiles)
        elif isinstance(step, Calls):
            _kernel(step.site, step.kernel)
            operands = len(step.kernel.operands)
            _table(step.site, step, program.tiles, addresses=operands, arguments=len(step.kernel.arguments))
            strides = len(step.strides) == operands and all(0 <= s < chip.TILE_BYTES for s in step.strides)
            _require(strides, f"{step.site} has the wrong strides")
        else:
            _table(step.name, step, program.tiles)
            _port(step)
    for symbol in program.symbols:
        _table(symbol.name, symbol, program.tiles)
        sound = 0 <= symbol.first <= symbol.last < steps and 0 <= symbol.size <= chip.TILE_BYTES
        _require(sound, f"the symbol {symbol.name} is out of range")
    for scatter in program.weights:
        _scatter(scatter, program.tiles)
    _host(program)


def check_blobs(wanted: Mapping[str, int], found: Mapping[str, int]) -> None:
    """Both have the size of each weight blob."""
    _require(wanted.keys() == found.keys(), "its weights and their tables differ in name")
    for name, size in wanted.items():
        _require(size == found[name], f"the weights {name!r} do not match their table")


def check_operations(operations: Iterable[Operation]) -> None:
    for each in operations:
        _names([each.name, each.operator, *each.module])
        _require(0 <= each.macs < 1 << 63, f"{each.name} has an impossible number of products")


def _names(names: Iterable[str]) -> None:
    _require(not re.search(r"[\ud800-\udfff]", "".join(names)), "a name in it is not Unicode")


def _kernel(site: str, kernel: Kernel) -> None:
    names = [*kernel.operands, *dict(kernel.arguments)]
    sound = all(name.isascii() and name.isidentifier() for name in (kernel.name, *names))
    sound &= len(set(names)) == len(names) <= MAX_FIELDS and bool(kernel.writes and kernel.arguments)
    sound &= all(kind in get_args(ArgumentType) for _, kind in kernel.arguments)
    for own in kernels.COPY, kernels.gemm("fp16"):  # The chip's rules name their operands and arguments.
        sound &= kernel.kind != own.kind or names == [*own.operands, *dict(own.arguments)]
    _require(sound, f"the kernel of {site} has malformed operands or arguments")
    arguments, addresses = (np.ones((1, len(each)), int) for each in (kernel.arguments, kernel.operands))
    with prefixed(f"the kernel {kernel.name}", ValueError):
        formulas.extents(kernel, arguments)
        formulas.priced(kernel, arguments, addresses)


def _host(program: Program) -> None:
    inputs = {each.name: each for each in program.host.inputs}
    _require(len(inputs) == len(program.host.inputs), "two inputs have one name")
    supplied = {name: _size(name, each.shape) for name, each in inputs.items()}
    integers = {name: each.shape for name, each in inputs.items() if each.kind == "integer"}
    host_steps.check(program.host.steps, integers)
    program.host.ending.check(
        integers | {each.name: each.shape for each in program.host.steps}, program.results
    )
    for each in inputs.values():
        is_typed = each.type in host_steps.TYPES and ("float" in each.type) != (each.kind == "integer")
        _require(is_typed or not each.type, f"the input {each.name} has an unknown type")
    integers |= {each.name: each.shape for each in program.host.steps if "float" not in each.type}
    supplied |= {each.name: math.prod(each.shape) for each in program.host.steps}
    blobs, loaded = program.room().weights, program.loaded()
    for lookup in program.host.lookups:
        sound = all(name in integers for name in lookup.inputs)
        sound &= all(each.dtype == np.int32 and each.ndim == 1 for each in (lookup.constants, lookup.indices))
        sound &= min(lookup.rows, lookup.columns) > 0 and lookup.table not in loaded
        sound &= lookup.precision in DTYPES
        sound &= blobs[lookup.table] == matrix_bytes(lookup.rows, lookup.columns, lookup.precision)
        _require(sound and lookup.name not in supplied, f"the lookup {lookup.name} is malformed")
        known = sum(math.prod(integers[name]) for name in lookup.inputs) + len(lookup.constants)
        inside = (lookup.indices >= 0) & (lookup.indices < known)
        _require(inside.all(), f"the lookup {lookup.name} has an index out of range")
        supplied[lookup.name] = len(lookup.indices) * lookup.columns
    for port in program.steps:
        if isinstance(port, Port) and port.direction == "input":
            is_supplied = {*map(supplied.get, port.names)} == {_size(port.name, port.shape)}
            _require(is_supplied, f"the host has nothing to write to {port.name}")


def _size(name: str, shape: tuple[int, ...]) -> int:
    """The elements of an array, if a port may have its shape."""
    _require(len(shape) <= MAX_AXES, f"{name} has {len(shape)} axes, and the limit is {MAX_AXES}")
    sound = shape and min(shape) > 0 and 2 * math.prod(shape) <= chip.TILES * chip.TILE_BYTES
    _require(sound, f"{name} has an impossible shape")
    return math.prod(shape)


def _transfers(site: str, transfers: Transfers, tiles: int) -> None:
    sound = all(0 <= each < 1 << 24 for each in (transfers.source, transfers.destination, transfers.stride))
    _require(sound, f"{site} has an address or a stride out of range")
    receivers = transfers.receivers
    _require(receivers.ndim == 2 and receivers.shape[1] <= tiles, f"{site} has malformed audiences")
    ranges = _RANGES | {"receivers": (0, tiles), "sender": (0, tiles), "audience": (0, len(receivers))}
    _columns(site, transfers, transfers.sender.size, ranges, {"receivers": receivers.shape})


def _scatter(scatter: Scatter, tiles: int) -> None:
    _table(scatter.name, scatter, tiles)
    offsets = [scatter.step, scatter.stride, *(start for _, start in scatter.arrays)]
    sound = 1 <= len(scatter.arrays) <= MAX_ITERATIONS and all(0 <= each < 1 << 30 for each in offsets)
    _require(sound, f"the weights {scatter.name} are out of range")


def _table(where: str, table: Any, tiles: int, **widths: int) -> None:
    shapes = {name: (table.tile.size, width) for name, width in widths.items()}
    _columns(where, table, table.tile.size, _RANGES | {"tile": (0, tiles)}, shapes)


def _columns(
    where: str, table: Any, rows: int, ranges: Mapping[str, tuple[int, int]], shapes: Mapping[str, Any]
) -> None:
    for name, column in asdict(table, recurse=False).items():
        if isinstance(column, np.ndarray):
            integers = column.dtype == bool if name == "paired" else column.dtype in (np.int16, np.int32)
            sound = integers and column.shape == shapes.get(name, (rows,)) and column.size > 0
            _require(sound, f"{where} has a malformed {name} column")
            low, high = ranges.get(name, (0, 1 << 30))
            sound = low <= int(column.min()) <= int(column.max()) < high
            _require(sound, f"{where} has a {name} out of range")


def _port(port: Port) -> None:
    size = _size(port.name, port.shape)
    rows, columns = port.rows.astype(np.int64), port.columns.astype(np.int64)
    whole = (rows * columns).min() > 0 and (rows * columns).sum() == size
    whole = whole and size % port.width == 0 and (port.row + rows).max() <= size // port.width
    _require(whole, f"the shards of {port.name} do not make up its shape")


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise BuildError(f"{complaint}.")
