"""A step of kernel calls. Tiles run side by side, and each tile's calls run in order."""

from collections.abc import Callable

import numpy as np

from ipubuild.ipu.chip import formulas
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.kernels.catalogue import has_rows
from ipubuild.ipu.package.program import Calls
from ipubuild.ipu.sim.native import Library
from ipubuild.ipu.sim.sandbox import Sandbox, locate
from ipubuild.ipu.sim.work import Work

_CALL_BYTES = 512  # What a call costs besides its operands' bytes.


class CallStep(Work):
    def __init__(self, sandbox: Sandbox, calls: Calls, looped: bool = False) -> None:
        self._calls, self._looped, kernel = calls, looped, calls.kernel
        order = np.argsort(calls.tile, kind="stable")
        tile, arguments = calls.tile[order], calls.arguments[order]
        table = np.zeros((len(tile), sum(kernel.slots)), np.int32)
        table[:, : len(calls.strides)] = locate(tile[:, None], calls.addresses[order])
        table[:, kernel.slots[0] :][:, : arguments.shape[1]] = arguments
        self._extents = formulas.extents(kernel, arguments)
        firsts = np.flatnonzero(np.diff(tile, prepend=-1))
        sizes = np.add.reduceat(sum(self._extents) + np.int64(_CALL_BYTES), firsts)
        super().__init__(sandbox, f"the kernel {kernel.name} of {calls.site}", table, firsts, sizes)
        self.strides[: len(calls.strides)] = calls.strides
        self._loop = sandbox.loop(kernel.name)
        self._copy, self._start = sandbox.reserve(table.shape)

    def in_sandbox(self, first: int, end: int, iteration: int, thread: int) -> None:
        self._copy[first:end] = self.table[first:end] + iteration * self.strides
        size = self.strides.nbytes
        self._loop(self._start + first * size, self._start + end * size, size, thread)

    def function(self, library: Library) -> Callable[..., int] | None:
        found = library.function(self._calls.kernel)
        return found if found and has_rows(self._calls.kernel, self._calls.arguments) else None

    def operator(self, iteration: int) -> str:
        return self._calls.site.partition(":")[0] + f", in iteration {iteration}," * self._looped

    def results(self, row: int, iteration: int) -> list[Ints]:
        """The memory that one call may write."""
        starts = self.table[row] + iteration * self.strides
        written = range(len(self._calls.kernel.reads), len(self._extents))
        return [self.sandbox.bytes[starts[each] :][: self._extents[each][row]] for each in written]
