"""Shares rounds of tasks among threads, while the caller watches the clock and stays interruptible."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import pairwise

import numpy as np

from ipubuild.core.errors import prefixed
from ipubuild.ipu.chip.chip import Ints

Task = Callable[[int], object]
"""It is given a thread number, which no task that runs at the same time has."""

_TICK = 0.1  # Seconds. Counting ticks leaves out any time for which the process was suspended.
_THREAD_BYTES = 1 << 18  # Work on fewer bytes than this is not worth waking a thread,
_TASK_BYTES = 1 << 23  # nor on fewer than this a second task for one.
_TASKS_PER_THREAD = 8


class Threads:
    """`interrupt` must make the tasks that are running end soon."""

    def __init__(self, number: int, interrupt: Callable[[], None]) -> None:
        self.number, self._interrupt = number, interrupt
        self._pool = ThreadPoolExecutor(number, "simulator")

    def run(self, rounds: Iterable[Sequence[Task]], timeout: float = math.inf) -> None:
        """Runs one round after another. It raises a task's error, or TimeoutError if a round takes too long.

        Either way, no task is left running.
        """
        job = _Job(iter(rounds))
        barrier = threading.Barrier(self.number, job.fetch)
        running: list[Future[None]] = []
        try:
            with prefixed("The simulator cannot start its threads", RuntimeError):
                for thread in range(self.number):
                    running.append(self._pool.submit(job.work, barrier, thread))
            while True:
                done, pending = wait(running, _TICK, FIRST_EXCEPTION)
                for each in done:
                    each.result()
                if not pending:
                    return
                job.ticks += 1
                if job.ticks * _TICK > timeout:
                    raise TimeoutError
        except BaseException:
            job.has_ended = True
            self._interrupt()
            barrier.abort()
            wait(running)
            raise

    def split(self, sizes: Ints) -> list[tuple[int, int]]:
        """Cuts a list of work into ranges of about equal bytes, one for each task."""
        ends = np.cumsum(sizes, dtype=np.int64)
        threads = np.clip(ends[-1] // _THREAD_BYTES, 1, self.number)
        tasks = threads * np.clip(ends[-1] // (threads * _TASK_BYTES), 1, _TASKS_PER_THREAD)
        cuts = np.searchsorted(ends, np.arange(1, tasks) * ends[-1] // tasks, "right")
        return list(pairwise(sorted({0, *cuts.tolist(), len(sizes)})))


class _Job:
    """Threads meet at a barrier after each round, and the last to come fetches the next round."""

    def __init__(self, rounds: Iterator[Sequence[Task]]) -> None:
        self.ticks = 0  # Since this round began.
        self._rounds, self.has_ended = rounds, False
        self._tasks: deque[Task] = deque()

    def work(self, barrier: threading.Barrier, thread: int) -> None:
        with suppress(threading.BrokenBarrierError):
            while not self.has_ended:
                barrier.wait()
                while task := self._take():
                    task(thread)

    def _take(self) -> Task | None:
        with suppress(IndexError):
            return None if self.has_ended else self._tasks.popleft()
        return None

    def fetch(self) -> None:
        """A round of one task is run here, without waking the other threads."""
        while not self.has_ended and (tasks := next(self._rounds, None)):
            self.ticks = 0
            if len(tasks) > 1:
                self._tasks.extend(tasks)
                return
            tasks[0](0)
        self.has_ended = True
