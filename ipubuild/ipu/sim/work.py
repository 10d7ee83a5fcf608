"""The simulator's unit of work: a table of calls or moves, whose rows threads can share."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.sim.native import Library
from ipubuild.ipu.sim.sandbox import Sandbox
from ipubuild.ipu.sim.threads import Rounds


class Work:
    """Its rows are in groups, which start at the rows `firsts` and touch `sizes` bytes.

    Groups may run side by side, and a group's rows run in order. `subject` names the work in an error.
    Native code reads `table` and `strides`, which no kernel can reach, so the sandbox must get a copy.
    """

    def __init__(self, sandbox: Sandbox, subject: str, table: Ints, firsts: Ints, sizes: Ints) -> None:
        self.sandbox, self.subject, self.table = sandbox, subject, np.ascontiguousarray(table, np.int32)
        self.strides = np.zeros(table.shape[1], np.int32)
        self._edges, self._ends = np.append(firsts, len(table)), np.cumsum(sizes, dtype=np.int64)

    def in_sandbox(self, first: int, end: int, iteration: int, thread: int) -> None:
        raise NotImplementedError

    def function(self, library: Library) -> Callable[..., int] | None:
        """The native code that does the same."""
        return None

    def operator(self, iteration: int) -> str:
        """What an overflow is blamed on."""
        return ""

    def ranges(self, count: int) -> Ints:
        """Cuts the rows into at most `count` ranges of about equal bytes, each a first row and an end."""
        cuts = np.searchsorted(self._ends, np.arange(1, count) * self._ends[-1] // count, "right")
        edges = np.unique([0, *self._edges[cuts], len(self.table)])
        return np.stack([edges[:-1], edges[1:]], axis=1)

    @property
    def size(self) -> int:
        return int(self._ends[-1])

    @cached_property
    def sandbox_ranges(self) -> list[list[int]]:
        ranges: list[list[int]] = self.ranges(self.sandbox.threads.tasks_for(self.size)).tolist()
        return ranges


Round = tuple[Work, int]
"""Work, and the iteration of its loop. It starts when the rounds before it have ended."""


def run_in_sandbox(sandbox: Sandbox, rounds: Sequence[Round]) -> None:
    tasks = (
        [partial(work.in_sandbox, first, end, iteration) for first, end in work.sandbox_ranges]
        for work, iteration in rounds
    )
    sandbox.run(Rounds(tasks, sandbox.threads.number), partial(described, rounds))


def described(rounds: Sequence[Round], index: int) -> tuple[str, str]:
    work, iteration = rounds[index]
    return work.subject, work.operator(iteration)
