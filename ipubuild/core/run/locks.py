"""The file locks that a build may have to wait for. A wait says what it is for, and ends with the build."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.events import Listener
from ipubuild.core.files import POLL_EVERY
from ipubuild.core.scheduler import stepping_aside
from ipubuild.core.store.blobs import CANNOT_WRITE
from ipubuild.core.store.store import Store

T = TypeVar("T")


class Locks:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store, self._listener = store, listener
        self._closed = threading.Event()

    def in_store(self, name: str, waiter: str, what: str) -> AbstractContextManager[int]:
        """Excludes every other thread and process that uses this store."""
        with prefixed(CANNOT_WRITE, OSError):
            return self.held(self._store.open_lock(name), waiter, what)

    @contextmanager
    def held(self, descriptor: int, waiter: str, what: str) -> Iterator[int]:
        """Locks an open file, and closes it afterwards. The lock lasts while any process shares the file."""
        from filelock import lock_descriptor  # A no-op takes no lock, and this would add a tenth to its time.

        try:
            self.polled(lambda: lock_descriptor(descriptor, blocking=False), waiter, what)
            yield descriptor
        finally:
            os.close(descriptor)

    def polled(self, attempt: Callable[[], T | None], waiter: str, what: str) -> T:
        """Repeats an attempt until it gives something."""
        if not (taken := attempt()):
            self._listener.waiting(waiter, what)
            with stepping_aside():
                while not (taken := attempt()):
                    if self._closed.wait(POLL_EVERY):
                        raise BuildError("The build was interrupted.")
        return taken

    def close(self) -> None:
        self._closed.set()
