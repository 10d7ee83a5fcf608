"""Every request to a remote goes through here: it retries, counts bytes, and gives up on silence."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from ipubuild.core.store.remote import threads
from ipubuild.core.store.remote.backend import Backend, Fault, Listed, NoRemote, Unsupported
from ipubuild.core.store.remote.settings import BUCKETS, Settings

T = TypeVar("T")
BACKOFF = (0.05, 0.15, 0.45)  # Seconds before each retry.
REMARK_EVERY = 5.0
SLOWEST = 100_000  # Bytes a second at which an upload may drain, unseen, from the buffers on its way.
_TICK = 0.05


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

    def _call(self, request: Callable[[Backend], T], *, writing: bool = False) -> T:
        """The request gets a thread that can be left behind, as a name server or a mount can hang."""
        self.check(writing=writing)
        backend = self._connected()
        outcome: Future[T] = Future()
        started = time.monotonic()

        def work() -> None:
            try:
                outcome.set_result(self._retrying(lambda: request(backend)))
            except BaseException as error:
                outcome.set_exception(error)

        threads.start(work)
        while not wait([outcome], _TICK).done:
            # Requests share the line, so one that is starved is no outage while another moves.
            patience = self._settings.timeout + sum(self._buffered.copy().values()) // SLOWEST
            if time.monotonic() - max(started, self._heard) > patience:
                self.fault = self.fault or f"it was silent for {patience:g} s"
            self.check()
        try:
            result = outcome.result()
        except Unsupported:
            raise
        except (Fault, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            if writing:
                self.write_fault = reason
            else:
                self.fault = self.fault or reason
            raise Fault(reason) from None
        self._alive()
        return result

    def _retrying(self, request: Callable[[], T]) -> T:
        for pause in BACKOFF:
            try:
                return request()
            except Fault as fault:
                if not fault.may_pass or self.fault:
                    raise
            time.sleep(pause)
        return request()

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


def _backend(settings: Settings) -> Backend:
    if settings.scheme in BUCKETS:
        from ipubuild.core.store.remote.bucket import BucketBackend

        return BucketBackend(settings)
    if settings.scheme:
        from ipubuild.core.store.remote.web import WebBackend

        return WebBackend(settings)
    from ipubuild.core.store.remote.folder import FolderBackend

    return FolderBackend(Path(settings.url))
