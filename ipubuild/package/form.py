"""Checks that a package's tables are well formed, so that other code can index by them."""

import math
import re
from typing import Any

import numpy as np
from attrs import asdict

from ipubuild.errors import BuildError
from ipubuild.package.program import Calls, Package, Phase, Port
from ipubuild.target import chip
from ipubuild.target.calls import ARGUMENTS, extents

MAX_STEPS = 10_000
MAX_ITERATIONS = 4096
MAX_RUN_STEPS = 1_000_000  # With loops unrolled.
_RANGES = {
    "address": (0, 1 << 24),
    "words": (1, 1 << 15),
    "paired": (0, 2),
    "arguments": (-(1 << 31), 1 << 31),
}


def check_form(package: Package) -> None:
    program = package.program
    _require(1 <= program.tiles <= chip.TILES, f"it has {program.tiles} tiles, and the chip has {chip.TILES}")
    edges = [0, program.code_address, program.table_address, program.table_end, chip.END]
    _require(edges == sorted(edges), "its code and tables are out of order")
    _require(
        all(1 <= block.count <= MAX_ITERATIONS for block in program.blocks), "a loop's count is out of range"
    )
    steps = len(program.steps)
    unrolled = sum(block.count * max(1, len(block.steps)) for block in program.blocks)
    _require(
        0 < steps <= MAX_STEPS and unrolled <= MAX_RUN_STEPS, f"it has {steps} steps and runs {unrolled}"
    )
    _require(program.outputs, "it has no output")
    names = [step.name if isinstance(step, Port) else step.site for step in program.steps]
    names += [
        *program.weights,
        *(each.name for each in program.blocks),
        *(each.name for each in program.symbols),
    ]
    _require(not re.search(r"[\ud800-\udfff]", "".join(names)), "a name in it is not Unicode")
    for step in program.steps:
        if isinstance(step, Phase):
            _table(step.site, step.sends, program.tiles)
            _table(step.site, step.receives, program.tiles)
        elif isinstance(step, Calls):
            operands = len(extents(step.kernel, np.ones((1, ARGUMENTS), int)))
            _table(step.site, step, program.tiles, addresses=operands, arguments=ARGUMENTS)
            strides = len(step.strides) == operands and all(0 <= s < chip.TILE_BYTES for s in step.strides)
            _require(strides, f"{step.site} has the wrong strides")
        else:
            _table(step.name, step, program.tiles)
            _port(step)
    for symbol in program.symbols:
        _table(symbol.name, symbol, program.tiles)
        sound = 0 <= symbol.first <= symbol.last < steps and 0 <= symbol.size <= chip.TILE_BYTES
        _require(sound, f"the symbol {symbol.name} is out of range")
    _require(program.weights.keys() == package.weights.keys(), "its weights and their tables differ in name")
    for name, scatter in program.weights.items():
        _table(name, scatter, program.tiles)
        _require(
            scatter.size.sum() == len(package.weights[name]), f"the weights {name!r} do not match their table"
        )


def _table(where: str, table: Any, tiles: int, **widths: int) -> None:
    ranges = _RANGES | {"tile": (0, tiles), "source": (0, tiles)}
    for name, column in asdict(table, recurse=False).items():
        if isinstance(column, np.ndarray):
            shape = (table.tile.size, widths[name]) if name in widths else (table.tile.size,)
            integers = column.dtype == bool if name == "paired" else column.dtype in (np.int16, np.int32)
            _require(
                integers and column.shape == shape and column.size > 0,
                f"{where} has a malformed {name} column",
            )
            low, high = ranges.get(name, (0, 1 << 30))
            _require(
                low <= int(column.min()) <= int(column.max()) < high, f"{where} has a {name} out of range"
            )


def _port(port: Port) -> None:
    size = math.prod(port.shape)
    sound = 0 < len(port.shape) <= 32 and min(port.shape) > 0 and 2 * size <= chip.TILES * chip.TILE_BYTES
    _require(sound, f"{port.name} has an impossible shape")
    rows, columns = port.rows.astype(np.int64), port.columns.astype(np.int64)
    inside = (port.row + rows <= size // port.shape[-1]) & (port.column + columns <= port.shape[-1])
    whole = inside.all() and (rows * columns).min() > 0 and (rows * columns).sum() == size
    _require(whole, f"the shards of {port.name} do not make up its shape")


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise BuildError(f"{complaint}.")
