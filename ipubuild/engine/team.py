"""The local store with the team's remote behind it, if there is one."""

import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.events import Listener
from ipubuild.store.blob import Blob, Key
from ipubuild.store.blobs import MissingBlob
from ipubuild.store.records import Record
from ipubuild.store.remote.settings import Settings
from ipubuild.store.store import Store

if TYPE_CHECKING:
    from ipubuild.store.remote.remote import Remote

STREAMED = 64 << 20  # Enough chunks to fill the line alone.


class Team:
    def __init__(self, store: Store, settings: Settings | None, listener: Listener) -> None:
        self.opened: Remote | None = None
        self._store = store
        self._settings = settings
        self._listener = listener
        self._opening = threading.Lock()

    @property
    def remote(self) -> "Remote | None":
        """Opened on first use, so that a no-op imports no network library."""
        if self._settings and not self.opened:
            from ipubuild.store.remote.remote import Remote

            with self._opening:
                say = self._listener
                self.opened = self.opened or Remote(self._settings, self._store, say.warn, say.remark)
        return self.opened

    def remote_for(self, stage: Stage) -> "Remote | None":
        return self.remote if self._settings and stage.shared and stage.pool in self._settings.pools else None

    def use(self, stage: Stage, key: Key) -> Record | None:
        """A local record. A trial that a build takes up is as new to the team as a result that it makes."""
        if not self._settings:
            return self._store.use(key, stage.pool)
        if record := self._store.records.use(key, stage.pool):
            return record
        if record := self._store.use(key, stage.pool):
            self.publish(stage, record)
        return record

    def lookup(self, stage: Stage, key: Key) -> Record | None:
        return remote.lookup(key) if (remote := self.remote_for(stage)) else None

    def publish(self, stage: Stage, record: Record) -> None:
        if remote := self.remote_for(stage):
            remote.publish(record)

    def absent(self, blobs: Sequence[Blob]) -> list[Blob]:
        """Those that the store still lacks after asking the remote for all of them at once."""
        absent = [blob for blob in blobs if not self._store.blobs.has(blob)]
        if absent and self.remote:
            self.remote.fetch(absent)
            return [blob for blob in absent if not self._store.blobs.has(blob)]
        return absent

    def require(self, blobs: Sequence[Blob]) -> None:
        if absent := self.absent(blobs):
            raise MissingBlob(*(blob.digest for blob in absent))

    def arriving(self, blobs: Sequence[Blob]) -> dict[Blob, Iterator[bytes]]:
        """As `require`, but each very large download is left to run while its bytes are read."""
        large = [blob for blob in blobs if blob.size > STREAMED and not self._store.blobs.has(blob)]
        streams = {blob: self.remote.stream(blob) for blob in large if self.remote}
        self.require([blob for blob in blobs if blob not in streams])
        return streams

    def traffic(self) -> dict[str, int]:
        link = self.opened.link if self.opened else None
        down, up = (link.downloaded_bytes, link.uploaded_bytes) if link else (0, 0)
        return {"downloaded_bytes": down, "uploaded_bytes": up}
