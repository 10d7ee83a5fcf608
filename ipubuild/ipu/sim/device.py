"""Runs a package: loads its weights once, then its tile programs and exchange tables for each input."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.chip.formats import DTYPES, from_panels, matrix_bytes, to_panels
from ipubuild.ipu.package.check import check
from ipubuild.ipu.package.program import LASTING, Calls, Package, Phase, Port, Symbol
from ipubuild.ipu.package.steps import finish
from ipubuild.ipu.sim import exchange, loader, native
from ipubuild.ipu.sim.calls import CallStep
from ipubuild.ipu.sim.host import Arrays, Written, host_values, port_values
from ipubuild.ipu.sim.sandbox import Round, Sandbox, locate
from ipubuild.ipu.sim.settings import from_environment

Floats = NDArray[np.float32]
Work = Callable[[int], list[Round]]
"""A step. It is called with its loop's iteration when the steps before it have ended."""


class Device:
    """With `refill`, a buffer becomes NaN when its life ends, so that any later read of it shows."""

    def __init__(self, package: Package, refill: bool = False) -> None:
        self._package, program, settings = package, package.program, from_environment()
        with ThreadPoolExecutor(1) as thread:
            building = thread.submit(native.library_for, program, settings.cpu)
            check(program, len(package.code))
        moves = [
            exchange.moves(step, block.count) if isinstance(step, Phase) else []
            for block in program.blocks
            for step in block.steps
        ]
        calls = [step for step in program.steps if isinstance(step, Calls)]
        table_bytes = sum(each.table.nbytes for tables in moves for each in tables)
        table_bytes += sum(len(step.tile) * step.kernel.call_bytes for step in calls)
        self._sandbox = sandbox = Sandbox(package.code, program.tiles, table_bytes, settings)
        loader.load(sandbox, package)
        library = building.result()
        twins = native.twins(package, library, sandbox.threads.number) if library else {}

        def prepare(step: Calls | Phase | Port, now: int, looped: bool) -> Work | Port:
            if isinstance(step, Calls):
                return CallStep(sandbox, step, twins.get(step.kernel), looped)
            return exchange.prepare(sandbox, step.site, moves[now]) if isinstance(step, Phase) else step

        self._blocks: list[tuple[int, list[Work | Port]]] = []
        dying = [symbol for symbol in program.symbols if refill and symbol.role not in LASTING]
        start = 0
        for block in program.blocks:
            steps: list[Work | Port] = []
            for now, step in enumerate(block.steps, start):
                steps.append(prepare(step, now, block.count > 1))
                # What a loop was given must outlast all its iterations.
                steps += [
                    partial(self._refill, symbol, block.count - 1 if symbol.first < start else 0)
                    for symbol in dying
                    if symbol.last == now
                ]
            self._blocks.append((block.count, steps))
            start += len(block.steps)
        self.clear()

    def clear(self) -> None:
        """Forgets the runs so far."""
        for symbol in self._package.program.state:
            self._sandbox.fill(symbol.tile, symbol.address, symbol.size, 0)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Arrays:
        known = host_values(self._package, inputs)
        results = {name: array for name, _, array in self._halting(port_values(self._package, known))}
        return finish(self._package.program.host.ending, known, results)

    def trace(self, inputs: Mapping[str, NDArray[Any]]) -> Iterator[tuple[str, int, Floats]]:
        """Halts at each result, and gives its name, its loop's iteration and its value."""
        return self._halting(port_values(self._package, host_values(self._package, inputs)))

    def _halting(self, values: Written) -> Iterator[tuple[str, int, Floats]]:
        waiting: list[tuple[Work, int]] = []
        for count, steps in self._blocks:
            for iteration, step in product(range(count), steps):
                if not isinstance(step, Port):
                    waiting.append((step, iteration))
                    continue
                self._finish(waiting)
                if step.direction == "input":
                    self._write(step, values[step.name, step.array(iteration)])
                elif name := step.array(iteration):
                    yield name, iteration, self._read(step)
        self._finish(waiting)

    def _finish(self, waiting: list[tuple[Work, int]]) -> None:
        """Runs the steps that lie between two ports, and empties their list."""
        if waiting:
            self._sandbox.run(each for step, iteration in waiting for each in step(iteration))
            waiting.clear()

    def _refill(self, symbol: Symbol, first_iteration: int, iteration: int) -> list[Round]:
        if iteration >= first_iteration:
            self._sandbox.fill(symbol.tile, symbol.address, symbol.size)
        return []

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
        table = [locate(port.tile, port.address), port.row, port.rows, port.column, port.columns]
        for start, row, rows, column, columns in np.transpose(table).tolist():
            stored = self._sandbox.bytes[start : start + matrix_bytes(rows, columns, port.precision)]
            yield stored.view(DTYPES[port.precision]), matrix[row : row + rows, column : column + columns]
