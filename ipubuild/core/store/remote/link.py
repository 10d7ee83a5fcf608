"""Every request to a remote goes through here: it retries, counts bytes, and gives up on silence."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ipubuild.core import threads
from ipubuild.core.store.remote.backend import THREADS, Backend, Busy, Fault, Listed, NoRemote, Unsupported
from ipubuild.core.store.remote.settings import BUCKETS, Settings

T = TypeVar("T")
U = TypeVar("U")
BACKOFF = (0.05, 0.15, 0.45)  # Seconds before each retry.
BUSY_BACKOFF = (0.25, 0.5, 1, 2, 4, 8, 8, 8)  # If the remote is busy. Jitter adds up to half as much again.
LONGEST_WAIT = 60  # Seconds that one request may pause in all, whatever the remote asks for.
REMARK_EVERY = 5.0
SLOWEST = 100_000  # Bytes a second at which an upload may drain, unseen, from the buffers on its way.
_TICK = 0.05
_BRISK = 100  # Items in a tick. A thread that does as many hardly waits, so more would only get in its way.


class Link:
    """After one fault it makes no more requests, or no more writes if it was a write that was refused."""

    def __init__(self, settings: Settings, remark: Callable[[str], None]) -> None:
        self.downloaded_bytes = self.uploaded_bytes = 0
        self.fault: str | None = None
        self.write_fault = None if settings.writes else "it is set to read-only"
        self.absence = ""  # A missing folder or bucket is no fault yet, as the first upload may make it.
        self._settings = settings
        self._remark = remark
        self._lock = threading.Lock()
        self._backend: Backend | None = None
        self._buffered: dict[object, int] = {}  # By upload that has been sent, and not yet answered.
        self._has_been_busy = False
        self._unanswered: set[Future[Any]] = set()
        self._thread = threading.local()
        self._heard = self._remarked = time.monotonic()

    def get(self, name: str, limit: int) -> bytes | None:
        """None if there is no such object. One that is longer than `limit` reads as empty, so as damaged."""

        def read(backend: Backend) -> bytes | None:
            pieces, size = [], 0
            try:
                for piece in backend.get(name):
                    self._alive(down=len(piece))
                    pieces.append(piece)
                    if (size := size + len(piece)) > limit:
                        return b""
            except FileNotFoundError as error:
                self.absence = str(error) if isinstance(error, NoRemote) else ""
                return None
            return b"".join(pieces)

        return self._call(read)

    def has(self, name: str) -> bool:
        return self._call(lambda backend: backend.has(name))

    def put(self, name: str, data: bytes) -> None:
        def alive(*, buffered: int = 0) -> None:
            self._buffered[alive] = buffered
            self._alive()

        try:
            self._call(lambda backend: backend.put(name, data, alive), writing=True)
        finally:
            self._buffered.pop(alive, None)
        self.absence = ""
        self._alive(up=len(data))

    def delete(self, name: str) -> None:
        self._call(lambda backend: backend.delete(name), writing=True)

    def listing(self, folder: str) -> list[Listed]:
        return self._call(lambda backend: list(backend.listing(folder, lambda **_: self._alive())))

    def check(self, *, writing: bool = False) -> None:
        if reason := self.fault or (writing and self.write_fault):
            raise Fault(reason)

    def abandon(self) -> None:
        """Ends every wait at once, on whatever thread."""
        self.fault = "the build was interrupted"

    def map(self, function: Callable[[U], T], items: Iterable[U]) -> list[T]:
        """Calls a function that makes requests for each item, on a few threads, and stops at an error.

        This thread watches over those, which spares each request a thread of its own.
        """
        pending, results = deque(enumerate(items)), dict[int, T]()

        def work() -> None:
            self._thread.is_watched = True
            try:
                for at, item in _drained(pending):
                    results[at] = function(item)
            finally:
                pending.clear()
                self._thread.is_watched = False

        def started() -> Future[None]:
            threads.start(partial(_settle, outcome := Future[None](), work))
            return outcome

        outcomes, done = [started()], -_BRISK
        try:
            while len(results) - done >= _BRISK:
                done = len(results)
                wait(outcomes, _TICK)
            outcomes += [started() for _ in range(min(THREADS - 1, len(pending)))]
            self._watch(outcomes)
        except KeyboardInterrupt:
            self.abandon()
            raise
        for outcome in outcomes:
            outcome.result()
        return [results[at] for at in range(len(results))]

    def _call(self, request: Callable[[Backend], T], *, writing: bool = False) -> T:
        backoff, busy_backoff, waited = list(BACKOFF), list(BUSY_BACKOFF), 0.0
        while True:
            self.check(writing=writing)
            outcome = self._attempt(request)
            error = outcome.exception()
            if isinstance(error, Busy) and busy_backoff:
                self._note_busy()
                pause = max(error.retry_after, step := busy_backoff.pop(0)) + random.uniform(0, step / 2)
            elif isinstance(error, Fault) and error.may_pass and backoff:
                pause = backoff.pop(0)
            else:
                break
            if (waited := waited + pause) > LONGEST_WAIT:
                break
            self._pause(pause, writing=writing)
        try:
            result = outcome.result()
        except Unsupported:
            raise
        except (Fault, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            reason += ", and is too busy to wait for" if isinstance(error, Busy) else ""
            if writing:
                self.write_fault = reason
            else:
                self.fault = self.fault or reason
            raise Fault(reason) from None
        self._alive()
        return result

    def _attempt(self, request: Callable[[Backend], T]) -> Future[T]:
        """The request needs a thread that can be left behind, as a name server or a mount can hang."""
        backend = self._connected()
        outcome: Future[T] = Future()

        def work() -> None:
            self._unanswered.add(outcome)
            _settle(outcome, partial(request, backend))
            self._unanswered.discard(outcome)

        if getattr(self._thread, "is_watched", False):
            work()
        else:
            threads.start(work)
            self._watch([outcome])
        return outcome

    def _watch(self, outcomes: list[Future[T]]) -> None:
        """Waits for them all, unless the remote falls silent or has failed."""
        looked, silence = time.monotonic(), 0.0
        while wait(outcomes, _TICK).not_done:
            # Requests share the line, so one that is starved is no outage while another moves.
            patience = self._settings.timeout + sum(self._buffered.copy().values()) // SLOWEST
            # A long tick is this process's doing: parsing a large record stops all its threads.
            before, looked = looked, time.monotonic()
            is_heard = self._heard > before or not self._unanswered
            silence = 0 if is_heard else silence + min(looked - before, 4 * _TICK)
            if silence > patience:
                self.fault = self.fault or f"it was silent for {patience:g} s"
            self.check()

    def _pause(self, seconds: float, *, writing: bool) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _TICK))
            self.check(writing=writing)

    def _note_busy(self) -> None:
        self._alive()
        with self._lock:
            is_news, self._has_been_busy = not self._has_been_busy, True
        if is_news:
            self._remark("      remote: it is busy, so requests wait their turn")

    def _alive(self, down: int = 0, up: int = 0) -> None:
        with self._lock:
            self.downloaded_bytes += down
            self.uploaded_bytes += up
            now = self._heard = time.monotonic()
            if is_due := (down or up) and now - self._remarked > REMARK_EVERY:
                self._remarked = now
        if is_due and self.downloaded_bytes + self.uploaded_bytes > 1e6:
            moved = f"{self.downloaded_bytes / 1e6:,.0f} MB down, {self.uploaded_bytes / 1e6:,.0f} MB up"
            self._remark(f"      remote: {moved}")

    def _connected(self) -> Backend:
        with self._lock:
            try:
                self._backend = self._backend or _backend(self._settings)
            except Fault as fault:
                self.fault = str(fault)
                raise
            return self._backend


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def _drained(shared: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield shared.popleft()


def _backend(settings: Settings) -> Backend:
    if settings.scheme in BUCKETS:
        from ipubuild.core.store.remote.bucket import BucketBackend

        return BucketBackend(settings)
    if settings.scheme:
        from ipubuild.core.store.remote.web import WebBackend

        return WebBackend(settings)
    from ipubuild.core.store.remote.folder import FolderBackend

    return FolderBackend(Path(settings.url))
