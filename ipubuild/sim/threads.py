"""Shares the tasks of one step among threads, while the caller watches the clock and stays interruptible."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from itertools import count, pairwise

import numpy as np

from ipubuild.errors import prefixed
from ipubuild.target.chip import Ints

Task = Callable[[int], object]
"""It is given the number of its thread."""

_TICK = 0.1  # Seconds. Counting ticks leaves out any time for which the process was suspended.
_THREAD_BYTES = 1 << 18  # Work on fewer bytes than this is not worth waking a thread,
_TASK_BYTES = 1 << 22  # nor on fewer than this a second task for one.
_TASKS_PER_THREAD = 8


class Threads:
    """`interrupt` must make the tasks that are running end soon."""

    def __init__(self, number: int, interrupt: Callable[[], None]) -> None:
        self.number, self._interrupt = number, interrupt
        self._pool = ThreadPoolExecutor(number, "simulator")

    def run(self, tasks: Iterable[Task], timeout: float = math.inf) -> None:
        """Raises the first error of a task, or TimeoutError. Either way, no task is left running."""
        queue = deque(tasks)
        running: list[Future[None]] = []
        try:
            with prefixed("The simulator cannot start its threads; see `ulimit -u`", RuntimeError):
                for thread in range(min(self.number, len(queue))):
                    running.append(self._pool.submit(_drain, queue, thread))
            for tick in count(1):
                done, pending = wait(running, _TICK, FIRST_EXCEPTION)
                for each in done:
                    each.result()
                if not pending:
                    return
                if tick * _TICK >= timeout:
                    raise TimeoutError
        except BaseException:
            queue.clear()
            self._interrupt()
            wait(running)
            raise

    def split(self, sizes: Ints) -> list[tuple[int, int]]:
        """Cuts a list of work into ranges of about equal bytes, one for each task."""
        ends = np.cumsum(sizes, dtype=np.int64)
        threads = np.clip(ends[-1] // _THREAD_BYTES, 1, self.number)
        tasks = threads * np.clip(ends[-1] // (threads * _TASK_BYTES), 1, _TASKS_PER_THREAD)
        cuts = np.searchsorted(ends, np.arange(1, tasks) * ends[-1] // tasks, "right")
        return list(pairwise(sorted({0, *cuts.tolist(), len(sizes)})))


def _drain(queue: deque[Task], thread: int) -> None:
    while True:
        try:
            task = queue.popleft()
        except IndexError:
            return
        task(thread)
