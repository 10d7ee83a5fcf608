"""A project's local store, with the team's remote behind it if there is one."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ipubuild.core import observed
from ipubuild.core.errors import prefixed
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.policy import load_policy
from ipubuild.core.store.records import Record
from ipubuild.core.store.remote.settings import load_settings
from ipubuild.core.store.store import Store

if TYPE_CHECKING:
    from ipubuild.core.store.remote.remote import Remote

STREAMED = 64 << 20  # Enough chunks to fill the line alone.
NO_TRAFFIC = {"downloaded_bytes": 0, "uploaded_bytes": 0}
Say = Callable[[str], None]


class Cache:
    def __init__(
        self,
        root: Path,
        warn: Say,
        remark: Say,
        *,
        store: Path | None = None,
        remote: bool = True,
        trusted: tuple[str, ...] = (),
    ) -> None:
        self.policy = policy = load_policy(root)
        settings = load_settings(policy, root)
        settings = replace(settings, trusted=trusted or settings.trusted)
        self.folder = observed.resolved(store or policy.store)
        with prefixed(f"Cannot use the store at {self.folder}", OSError):
            self.store = Store(self.folder, policy.pools, settings.trusted, policy.work, policy.places)
        self.opened: Remote | None = None
        self._settings = settings if remote and settings.url else None
        self._warn, self._remark = warn, remark
        self._opening = threading.Lock()

    @property
    def remote(self) -> "Remote | None":
        """Opened on first use, so that a no-op imports no network library."""
        if self._settings and not self.opened:
            from ipubuild.core.store.remote.remote import Remote

            with self._opening:
                self.opened = self.opened or Remote(self._settings, self.store, self._warn, self._remark)
        return self.opened

    @property
    def has_remote(self) -> bool:
        return self._settings is not None

    @property
    def remote_folder(self) -> Path | None:
        return Path(self._settings.url).resolve() if self._settings and not self._settings.scheme else None

    def shares(self, pool: str) -> bool:
        return self._settings is not None and pool in self._settings.pools

    def remote_for(self, pool: str, shared: bool) -> "Remote | None":
        return self.remote if shared and self.shares(pool) else None

    def absent(self, blobs: Sequence[Blob]) -> list[Blob]:
        """Those that the store still lacks after asking the remote for all of them at once."""
        absent = [blob for blob in blobs if not self.store.blobs.has(blob)]
        if absent and self.remote:
            self.remote.fetch(absent)
            return [blob for blob in absent if not self.store.blobs.has(blob)]
        return absent

    def require(self, blobs: Sequence[Blob]) -> None:
        if absent := self.absent(blobs):
            raise MissingBlob(*(blob.digest for blob in absent))

    def log(self, record: Record) -> bytes | None:
        """What its stage printed. None if that has been evicted."""
        if record.log is None:
            return b""
        with suppress(MissingBlob):
            self.require([record.log])
            return self.store.blobs.read(record.log)
        return None

    def arriving(self, blobs: Sequence[Blob]) -> dict[Blob, Iterator[bytes]]:
        """As `require`, but each very large download is left to run while its bytes are read."""
        large = [blob for blob in blobs if blob.size > STREAMED and not self.store.blobs.has(blob)]
        streams = {blob: self.remote.stream(blob) for blob in large if self.remote}
        self.require([blob for blob in blobs if blob not in streams])
        return streams

    def finish(self) -> dict[str, int]:
        """Waits for the uploads, unless Ctrl-C is being handled, and gives the traffic."""
        if not self.opened:
            return NO_TRAFFIC
        self.opened.finish(abandon=isinstance(sys.exception(), KeyboardInterrupt))
        link = self.opened.link
        return {"downloaded_bytes": link.downloaded_bytes, "uploaded_bytes": link.uploaded_bytes}

    def close(self) -> None:
        self.finish()
        try:
            self.store.close()
        except OSError as error:
            self._warn(f"could not tidy the store: {error}")
