"""Shares a job among threads, while the caller watches the clock and stays interruptible."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol

from ipubuild.core.errors import prefixed

Task = Callable[[int], object]
"""It is given a thread number, which no task that runs at the same time has."""

_TICK = 0.1  # Seconds. Counting ticks leaves out any time for which the process was suspended.
_THREAD_BYTES = 1 << 18  # Work on fewer bytes than this is not worth waking a thread,
_TASK_BYTES = 1 << 23  # nor on fewer than this a second task for one.
_TASKS_PER_THREAD = 8
_STACK_BYTES = 1 << 23  # A native GEMM widens its operands on the stack, to at most 4 MiB.


class Job(Protocol):
    """Rounds of tasks. A round starts when the one before it has ended."""

    @property
    def round(self) -> int:
        """The number of the one in progress."""

    def work(self, thread: int) -> None:
        """Every thread calls this, and it returns when no task is left."""

    def stop(self) -> None:
        """No task starts after this."""


class Threads:
    """`interrupt` must make the tasks that are running end soon."""

    def __init__(self, number: int, interrupt: Callable[[], None]) -> None:
        self.number, self._interrupt = number, interrupt
        self._pool = ThreadPoolExecutor(number, "simulator")

    def run(self, job: Job, timeout: float = math.inf) -> None:
        """It raises a task's error, or TimeoutError if a round takes too long. No task is left running."""
        running: list[Future[None]] = []
        try:
            with prefixed("The simulator cannot start its threads", RuntimeError):
                threading.stack_size(max(threading.stack_size(), _STACK_BYTES))
                for thread in range(self.number):
                    running.append(self._pool.submit(job.work, thread))
            watched, ticks = 0, 0
            while True:
                done, pending = wait(running, _TICK, FIRST_EXCEPTION)
                for each in done:
                    each.result()
                if not pending:
                    return
                watched, ticks = job.round, ticks + 1 if job.round == watched else 1
                if ticks * _TICK > timeout:
                    raise TimeoutError
        except BaseException:
            self._interrupt()  # First, since stopping may wait for a task.
            job.stop()
            wait(running)
            raise

    def tasks_for(self, size: int) -> int:
        """How many tasks Python should make of work on `size` bytes."""
        threads = min(max(size // _THREAD_BYTES, 1), self.number)
        return threads * min(max(size // (threads * _TASK_BYTES), 1), _TASKS_PER_THREAD)


class Rounds:
    """A Job whose threads meet at a barrier after each round. The last to come fetches the next round."""

    def __init__(self, rounds: Iterable[Sequence[Task]], threads: int) -> None:
        self.round = -1
        self._rounds, self._has_ended = iter(rounds), False
        self._barrier = threading.Barrier(threads, self._fetch)
        self._tasks: deque[Task] = deque()

    def work(self, thread: int) -> None:
        with suppress(threading.BrokenBarrierError):
            while not self._has_ended:
                self._barrier.wait()
                while task := self._take():
                    task(thread)

    def stop(self) -> None:
        self._has_ended = True
        self._barrier.abort()

    def _take(self) -> Task | None:
        with suppress(IndexError):
            return None if self._has_ended else self._tasks.popleft()
        return None

    def _fetch(self) -> None:
        """A round of one task is run here, without waking the other threads."""
        while not self._has_ended and (tasks := next(self._rounds, None)):
            self.round += 1
            if len(tasks) > 1:
                self._tasks.extend(tasks)
                return
            tasks[0](0)
        self._has_ended = True
