"""Turns a step of kernel calls into tasks. Tiles run side by side, and each tile's calls run in order."""

from functools import partial
from itertools import count

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import formulas
from ipubuild.ipu.package.program import Calls
from ipubuild.ipu.sim.native import Twin
from ipubuild.ipu.sim.sandbox import Round, Sandbox, locate

_SAMPLE_STEP = 617  # A prime, so that samples spread over a step's calls.


class CallStep:
    """With a `twin`, that does the work, and one call of each run is checked against the package's code."""

    def __init__(self, sandbox: Sandbox, calls: Calls, twin: Twin | None, looped: bool = False) -> None:
        self._sandbox, self._twin, self._loop = sandbox, twin, sandbox.loop(calls.kernel.name)
        self._subject = f"the kernel {calls.kernel.name} of {calls.site}"
        self._operator, self._looped = calls.site.partition(":")[0], looped
        order = np.argsort(calls.tile, kind="stable")
        tile, arguments = calls.tile[order], calls.arguments[order]
        self._addresses = locate(tile[:, None], calls.addresses[order])
        self._strides = np.array(calls.strides)
        # A twin reads this table, which no kernel can reach. The sandbox gets a copy.
        self._table = np.zeros((len(tile), sum(calls.kernel.slots)), np.int32)
        self._table[:, calls.kernel.slots[0] :][:, : arguments.shape[1]] = arguments
        self._copy, self._start = sandbox.put(self._table)
        self._extents = formulas.extents(calls.kernel, arguments)
        self._written = range(len(calls.kernel.reads), len(calls.kernel.operands))
        firsts = np.flatnonzero(np.diff(tile, prepend=-1))
        edges = [*firsts.tolist(), len(tile)]
        parts = sandbox.threads.split(np.add.reduceat(sum(self._extents), firsts))
        self._parts = [(edges[first], edges[end]) for first, end in parts]
        self._samples = count(0, _SAMPLE_STEP)

    def __call__(self, iteration: int) -> list[Round]:
        self._table[:, : len(self._strides)] = self._addresses + iteration * self._strides
        self._copy[:] = self._table
        sample = next(self._samples) % len(self._table)
        run = partial(self._checked, sample) if self._twin else self._in_sandbox
        operator = self._operator + f", in iteration {iteration}," * self._looped
        return [Round(self._subject, [partial(run, *part) for part in self._parts], operator)]

    def _in_sandbox(self, first: int, end: int, thread: int) -> None:
        size = self._table[0].nbytes
        self._loop(self._start + first * size, self._start + end * size, size, thread)

    def _natively(self, first: int, end: int, thread: int) -> None:
        """If the twin declines a call, the sandbox takes over from there."""
        assert self._twin
        if (first := first + self._twin(self._sandbox.bytes, self._table[first:end], thread)) < end:
            self._in_sandbox(first, end, thread)

    def _checked(self, sample: int, first: int, end: int, thread: int) -> None:
        if first <= sample < end:
            self._compare(sample, thread)
        self._natively(first, end, thread)

    def _compare(self, row: int, thread: int) -> None:
        """Makes one call both ways, and leaves no trace of it."""
        spans = [(self._table[row, operand], self._extents[operand][row]) for operand in self._written]
        outputs = [self._sandbox.bytes[start : start + size] for start, size in spans]
        before, results = [output.copy() for output in outputs], []
        for run in self._in_sandbox, self._natively:
            run(row, row + 1, thread)
            results.append([output.tobytes() for output in outputs])
            for output, saved in zip(outputs, before, strict=True):
                output[:] = saved
        if results[0] != results[1]:
            raise BuildError(
                f"The simulator's native code disagrees with {self._subject}. "
                "Set IPUBUILD_SIM_CPU=wasm to run the package's own code."
            )
