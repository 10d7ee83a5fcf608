"""Runs a package: loads its weights once, then its tile programs and exchange tables for each input."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.package.check import check
from ipubuild.package.program import Calls, Package, Phase, Port, Symbol
from ipubuild.package.receives import heard
from ipubuild.sim.host import port_values
from ipubuild.sim.sandbox import Sandbox
from ipubuild.target.formats import from_panels, matrix_bytes, to_panels

Floats = NDArray[np.float32]


class Device:
    """With `refill`, a buffer becomes NaN when its life ends, so that any later read of it shows."""

    def __init__(self, package: Package, refill: bool = False) -> None:
        self._package, program = package, package.program
        check(program, len(package.code))
        calls = sum(
            len(step.tile) * step.kernel.call_bytes for step in program.steps if isinstance(step, Calls)
        )
        phases = [step for step in program.steps if isinstance(step, Phase)]
        moves = sum(len(each.sender) * each.receivers.shape[1] for step in phases for each in step.transfers)
        self._sandbox = sandbox = Sandbox(package.code, program.tiles, calls + 16 * moves)
        for scatter in program.weights:
            for iteration in range(len(scatter.arrays)):
                for tile, address, runs in scatter.shards(package.weights, iteration):
                    at = sandbox.locate(np.array(tile), np.array(address))
                    sandbox.bytes[at : at + runs.size].reshape(runs.shape)[:] = runs
        self._blocks: list[tuple[int, list[Callable[[int], object] | Port]]] = []
        dying = [symbol for symbol in program.symbols if refill and symbol.role != "parameter"]
        start = 0
        for block in program.blocks:
            steps: list[Callable[[int], object] | Port] = []
            for now, step in enumerate(block.steps, start):
                steps.append(self._prepare(step))
                # What a loop was given must outlast all its iterations.
                steps += [
                    partial(self._refill, symbol, block.count - 1 if symbol.first < start else 0)
                    for symbol in dying
                    if symbol.last == now
                ]
            self._blocks.append((block.count, steps))
            start += len(block.steps)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Floats]:
        return {name: array for name, _, array in self.trace(inputs)}

    def trace(self, inputs: Mapping[str, NDArray[Any]]) -> Iterator[tuple[str, int, Floats]]:
        """Halts at each output, and gives its name, its loop's iteration and its value."""
        values = port_values(self._package, inputs)
        for count, steps in self._blocks:
            for iteration in range(count):
                for step in steps:
                    if not isinstance(step, Port):
                        step(iteration)
                    elif step.direction == "input":
                        self._write(step, values[step.name])
                    else:
                        yield step.name, iteration, self._read(step)

    def _prepare(self, step: Calls | Phase | Port) -> Callable[[int], object] | Port:
        if isinstance(step, Port):
            return step
        return self._calls(step) if isinstance(step, Calls) else self._phase(step)

    def _calls(self, calls: Calls) -> Callable[[int], object]:
        operands, arguments = calls.kernel.slots
        table, start, end = self._sandbox.reserve(len(calls.tile), operands + arguments)
        table[:, operands : operands + len(calls.kernel.arguments)] = calls.arguments
        addresses = self._sandbox.locate(calls.tile[:, None], calls.addresses)
        loop = self._sandbox.loop("call", calls.kernel.name)

        def run(iteration: int) -> object:
            table[:, : len(calls.strides)] = addresses + iteration * np.array(calls.strides)
            return loop(start, end, table[0].nbytes)

        return run

    def _phase(self, phase: Phase) -> Callable[[int], object]:
        locate, tables = self._sandbox.locate, []
        for each in phase.transfers:
            columns = locate(each.sender, each.sources), np.full(len(each.time), each.stride), each.sizes
            tile, time, address, *rest = heard(each, each.audience, each.time, each.destinations, *columns)
            tables.append(np.stack([time, locate(tile, address), *rest], axis=1))
        moves = np.concatenate(tables)
        table, start, end = self._sandbox.reserve(len(moves), 4)
        table[:] = moves[np.argsort(moves[:, 0], kind="stable"), 1:]
        loop = self._sandbox.loop("move")
        return lambda iteration: loop(start, end, iteration)

    def _refill(self, symbol: Symbol, first_iteration: int, iteration: int) -> None:
        if iteration >= first_iteration:
            self._sandbox.refill(symbol.tile, symbol.address, symbol.size)

    def _write(self, port: Port, array: NDArray[Any]) -> None:
        for stored, block in self._shards(port, array.reshape(-1, port.width)):
            stored[:] = to_panels(block).ravel()

    def _read(self, port: Port) -> Floats:
        array = np.full(port.shape, np.nan, np.float32)
        for stored, block in self._shards(port, array.reshape(-1, port.width)):
            block[:] = from_panels(stored, *block.shape)
        return array

    def _shards(self, port: Port, matrix: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Each shard's SRAM, beside its block of `matrix`."""
        table = [
            self._sandbox.locate(port.tile, port.address),
            port.row,
            port.rows,
            port.column,
            port.columns,
        ]
        for start, row, rows, column, columns in np.transpose(table).tolist():
            stored = self._sandbox.bytes[start : start + matrix_bytes(rows, columns, "fp16")].view("<f2")
            yield stored, matrix[row : row + rows, column : column + columns]
