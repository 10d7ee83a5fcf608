"""Shares out the build's cores and the machine's memory among the stages that run."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from ipubuild.core import host
from ipubuild.core.declare.stage import Stage


class Capacity:
    """Stages start in the order in which they ask, so small ones cannot keep a large one waiting for ever."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._waiting: deque[Stage] = deque()
        self._running: list[Stage] = []
        self._change = threading.Condition()

    @contextmanager
    def share(self, stage: Stage) -> Iterator[None]:
        with self._change:
            self._waiting.append(stage)
            try:
                self._change.wait_for(lambda: self._waiting[0] is stage and self._fits(stage))
                self._running.append(stage)
            finally:
                self._waiting.remove(stage)
                self._change.notify_all()
        try:
            yield
        finally:
            with self._change:
                self._running.remove(stage)
                self._change.notify_all()

    def _fits(self, stage: Stage) -> bool:
        """One that asks for more than there is runs alone."""
        stages = [*self._running, stage]
        memory = sum(each.bytes_reserved() for each in stages)
        has_room = sum(each.cores for each in stages) <= self._cores and (
            not memory or memory <= self._memory
        )
        return has_room or not self._running

    @cached_property
    def _memory(self) -> int:
        return host.memory()
