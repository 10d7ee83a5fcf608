"""Runs a package: loads its weights once, then its tile programs and exchange tables for each input."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.package.check import check
from ipubuild.ipu.package.program import LASTING, Calls, Package, Phase, Port, Symbol
from ipubuild.ipu.package.steps import finish
from ipubuild.ipu.sim import exchange, loader, native, ports
from ipubuild.ipu.sim.calls import CallStep
from ipubuild.ipu.sim.dispatch import Dispatch
from ipubuild.ipu.sim.host import Arrays, Written, host_values, port_values
from ipubuild.ipu.sim.sandbox import Sandbox
from ipubuild.ipu.sim.settings import Settings, from_environment
from ipubuild.ipu.sim.work import Round, Work, run_in_sandbox

Floats = NDArray[np.float32]


class Device:
    """With `refill`, a buffer becomes NaN when its life ends, so that any later read of it shows.

    It expects so many `runs`, and builds native code once those made and expected would repay that.
    """

    def __init__(self, package: Package, refill: bool = False, runs: int = 1) -> None:
        self._package, program, settings = package, package.program, from_environment()
        self._cpu, self._runs_to_repay = settings.cpu, native.runs_that_repay(program, settings.cpu)
        self._dispatches: dict[int, Dispatch] = {}
        with ThreadPoolExecutor(1) as thread:
            if runs >= self._runs_to_repay:
                thread.submit(native.build, package, settings.cpu)  # `expect` finds it, or reports its fault.
            self._load(refill, settings)
        self.expect(runs)
        self.clear()

    def _load(self, refill: bool, settings: Settings) -> None:
        package, program = self._package, self._package.program
        check(program, len(package.code))
        moves = [
            exchange.moves(step, block.count) if isinstance(step, Phase) else []
            for block in program.blocks
            for step in block.steps
        ]
        calls = [step for step in program.steps if isinstance(step, Calls)]
        table_bytes = sum(each.table.nbytes for tables in moves for each in tables)
        table_bytes += sum(len(step.tile) * step.kernel.call_bytes for step in calls)
        self._sandbox = Sandbox(package.code, program.tiles, table_bytes, settings)
        self._stretches = self._between_ports(moves, refill)
        loader.load(self._sandbox, package)

    def expect(self, runs: int) -> None:
        """Prepares for so many more runs."""
        if runs < self._runs_to_repay:
            return
        self._runs_to_repay = math.inf
        if library := native.library_for(self._package, self._cpu):
            for index, (rounds, _, _) in enumerate(self._stretches):
                if rounds:
                    self._dispatches[index] = Dispatch(self._sandbox, library, rounds)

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
        self.expect(1)
        self._runs_to_repay -= 1
        for index, (rounds, port, iteration) in enumerate(self._stretches):
            if index in self._dispatches:
                self._dispatches[index].run()
            elif rounds:
                run_in_sandbox(self._sandbox, rounds)
            if port and port.direction == "input":
                ports.write(self._sandbox.bytes, port, values[port.name, port.array(iteration)])
            elif port and (name := port.array(iteration)):
                yield name, iteration, ports.read(self._sandbox.bytes, port)

    def _between_ports(
        self, moves: Sequence[Sequence[exchange.Moves]], refill: bool
    ) -> list[tuple[list[Round], Port | None, int]]:
        """A whole run: the rounds that come before each port, that port, and its loop's iteration."""
        program, sandbox = self._package.program, self._sandbox
        dying = [symbol for symbol in program.symbols if refill and symbol.role not in LASTING]
        stretches: list[tuple[list[Round], Port | None, int]] = []
        rounds: list[Round] = []
        start = 0
        for block in program.blocks:
            steps: list[Work | Port] = []
            for now, step in enumerate(block.steps, start):
                if isinstance(step, Phase):
                    steps += [exchange.MoveStep(sandbox, step.site, each) for each in moves[now]]
                else:
                    steps.append(step if isinstance(step, Port) else CallStep(sandbox, step, block.count > 1))
                # What a loop was given must outlast all its iterations.
                steps += [
                    _Refill(sandbox, symbol, block.count - 1 if symbol.first < start else 0)
                    for symbol in dying
                    if symbol.last == now
                ]
            for iteration, each in product(range(block.count), steps):
                if isinstance(each, Port):
                    stretches.append((rounds, each, iteration))
                    rounds = []
                else:
                    rounds.append((each, iteration))
            start += len(block.steps)
        return [*stretches, (rounds, None, 0)]


class _Refill(Work):
    """It has one row."""

    def __init__(self, sandbox: Sandbox, symbol: Symbol, first_iteration: int) -> None:
        super().__init__(sandbox, symbol.name, np.zeros((1, 1), np.int32), np.zeros(1, int), np.ones(1, int))
        self._symbol, self._first_iteration = symbol, first_iteration

    def in_sandbox(self, first: int, end: int, iteration: int, thread: int) -> None:
        if iteration >= self._first_iteration:
            self.sandbox.fill(self._symbol.tile, self._symbol.address, self._symbol.size)
