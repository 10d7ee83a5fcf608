"""Runs rounds in native code, which hands out their tasks itself, and checks a sample against the sandbox.

A round may last only microseconds, which is less than Python takes to start one.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.sim.calls import CallStep
from ipubuild.ipu.sim.native import Library
from ipubuild.ipu.sim.sandbox import Sandbox
from ipubuild.ipu.sim.work import Round, Work, described

_FUNCTION, _TABLE, _STRIDES, _FIRST, _END, _ITERATION, _AFTER, _ROUND = range(8)  # A Task of x86.py.
_DONE, _IS_STOPPED = 16, 17  # In its Progress.
_TASK_BYTES = 1 << 16
_TASKS_PER_THREAD = 32


class Dispatch:
    """A table of tasks, in order. Python does those that have no function."""

    def __init__(self, sandbox: Sandbox, library: Library, rounds: Sequence[Round]) -> None:
        self._sandbox, self._library, self._rounds = sandbox, library, rounds
        self._rounds_of: dict[Work, list[int]] = {}
        for index, (work, _) in enumerate(rounds):
            self._rounds_of.setdefault(work, []).append(index)
        self._functions = {work: work.function(library) for work in self._rounds_of}
        own = {work: _tasks(work, function) for work, function in self._functions.items()}
        counts = [len(own[work]) for work, _ in rounds]
        self._starts = np.cumsum([0, *counts])
        self._plain = np.concatenate([own[work] for work, _ in rounds])
        shared = [(iteration, self._starts[index], index) for index, (_, iteration) in enumerate(rounds)]
        self._plain[:, _ITERATION:] = np.repeat(shared, counts, axis=0)
        self._random = Random(0)

    def run(self) -> None:
        self._tasks, self._progress = self._plain.copy(), np.zeros(_IS_STOPPED + 1, np.int64)
        checked = (work for work, found in self._functions.items() if found and isinstance(work, CallStep))
        self._samples = dict(map(self._sample, checked))
        self._sandbox.run(self, partial(described, self._rounds))

    @property
    def round(self) -> int:
        return int(self._tasks[min(self._progress[_DONE], len(self._tasks) - 1), _ROUND])

    def stop(self) -> None:
        self._progress[_IS_STOPPED] = 1

    def work(self, thread: int) -> None:
        tables = self._sandbox.bytes.ctypes, self._tasks.ctypes, ctypes.c_long(len(self._tasks))
        take, done = partial(self._library.work, *tables, self._progress.ctypes), 0
        while (index := take(ctypes.c_long(done))) >= 0:
            function, _, _, first, end, iteration, _, number = self._tasks[index].tolist()
            work, done = self._rounds[number][0], 1
            if function:
                raise FloatingPointError
            if index in self._samples:
                assert isinstance(work, CallStep)
                self._checked(work, self._tasks[index], self._samples[index], thread)
            else:
                work.in_sandbox(first, end, iteration, thread)

    def _sample(self, work: Work) -> tuple[int, int]:
        """Picks one of its calls. That call's task goes first in its round, since it will take longest."""
        number, row = self._random.choice(self._rounds_of[work]), self._random.randrange(len(work.table))
        start, stop = self._starts[number : number + 2].tolist()
        holder = start + int(self._tasks[start:stop, _END].searchsorted(row, "right"))
        self._tasks[[start, holder]] = self._tasks[[holder, start]]
        self._tasks[start, _FUNCTION] = 0
        return start, row

    def _checked(self, work: CallStep, task: Ints, row: int, thread: int) -> None:
        """Does a task natively, and makes one of its calls in the sandbox too."""
        function, part, iteration = self._functions[work], task.copy(), int(task[_ITERATION])
        assert function
        call = partial(function, self._sandbox.bytes.ctypes, part.ctypes)

        def natively(first: int, end: int) -> bool:
            part[_FIRST], part[_END] = first, end
            return bool(call())

        if not natively(task[_FIRST], row):
            raise FloatingPointError
        results = work.results(row, iteration)
        before = [each.copy() for each in results]
        work.in_sandbox(row, row + 1, iteration, thread)
        right = [each.tobytes() for each in results]
        for each, saved in zip(results, before, strict=True):
            each[:] = saved
        if not natively(row, row + 1) or [each.tobytes() for each in results] != right:
            raise BuildError(
                f"The simulator's native code disagrees with {work.subject}. "
                "Set IPUBUILD_SIM_CPU=wasm to run the package's own code."
            )
        if not natively(row + 1, task[_END]):
            raise FloatingPointError


def _tasks(work: Work, function: Callable[..., int] | None) -> Ints:
    most = work.sandbox.threads.number * _TASKS_PER_THREAD
    ranges = work.ranges(min(1 + work.size // _TASK_BYTES, most)) if function else work.sandbox_ranges
    tasks = np.zeros((len(ranges), _ROUND + 1), np.int64)
    address = ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]
    tasks[:, :_FIRST] = address or 0, work.table.ctypes.data, work.strides.ctypes.data
    tasks[:, _FIRST:_ITERATION] = ranges
    return tasks
