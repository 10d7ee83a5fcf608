"""Runs work on threads, a few at a time, and the critical path first."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ipubuild.core.declare.walk import in_order

T = TypeVar("T")
MOST_ASIDE = 64  # Each holds a thread and a few open files.
_THREAD = threading.local()


class Scheduler(Generic[T]):
    """Of the items that are ready, it starts the one with the longest path of work ahead of it.

    `readers` gives the items that wait for one, and `seconds` estimates how long one takes. The owner adds
    what has become ready after each `wait`, and only then calls `start`, so a chain that has begun can go on.
    """

    def __init__(
        self,
        jobs: int,
        work: Callable[[T], Any],
        readers: Callable[[T], Iterable[T]],
        seconds: Callable[[T], float],
    ) -> None:
        self.running = 0
        self.urgent: deque[T] = deque()  # These start before any other, in this order.
        self._jobs, self._work, self._readers, self._seconds = jobs, work, readers, seconds
        self._new: list[T] = []  # Ranked only when one must start, as their readers are known by then.
        self._ranked: list[tuple[float, int, T]] = []
        self._arrivals = itertools.count()
        self._ahead: dict[T, float] = {}  # Seconds from an item's start to the end of all that waits for it.
        self._aside = 0
        self._events: SimpleQueue[Any] = SimpleQueue()

    def __len__(self) -> int:
        """Counts the items that are ready, and have not started."""
        return len(self.urgent) + len(self._new) + len(self._ranked)

    @property
    def free(self) -> int:
        return self._jobs + min(self._aside, MOST_ASIDE) - self.running

    def add(self, item: T) -> None:
        self._new.append(item)

    def pop(self) -> T:
        if self.urgent:
            return self.urgent.popleft()
        if len(self._new) == 1 and not self._ranked:
            return self._new.pop()
        for item in in_order(self._new, self._readers, str, skip=self._ahead):
            later = max((self._ahead[each] for each in self._readers(item)), default=0)
            self._ahead[item] = later + self._seconds(item)
        for item in reversed(self._new):  # A tie goes to the newest batch, and there to the first added.
            heapq.heappush(self._ranked, (-self._ahead[item], -next(self._arrivals), item))
        self._new.clear()
        return heapq.heappop(self._ranked)[-1]

    def start(self) -> None:
        for _ in range(min(self.free, len(self))):
            threading.Thread(target=self._run, args=(self.pop(),), daemon=True).start()
            self.running += 1

    def wait(self) -> tuple[T, Any] | None:
        """Returns an item that has ended, with its result, or None if one has stepped aside or back."""
        event = None
        while event is None:  # If Ctrl-C reaches another thread, Python raises it only once this one wakes.
            with suppress(Empty):
                event = self._events.get(timeout=0.2)
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, int):
            self._aside += event
            return None
        self.running -= 1
        return event[0], event[1]

    def _run(self, item: T) -> None:
        _THREAD.events = self._events
        try:
            self._events.put((item, self._work(item)))
        except BaseException as error:
            self._events.put(error)


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Lets another item start while the one on this thread waits, as for a lock or another machine."""
    events: SimpleQueue[int] = getattr(_THREAD, "events", SimpleQueue())
    events.put(1)
    try:
        yield
    finally:
        events.put(-1)
