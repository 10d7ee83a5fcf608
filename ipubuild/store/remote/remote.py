"""A build's view of the shared cache. It deals with its own faults: none of them may fail a build."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Literal

from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Digest, Key, leaves, stored_digests
from ipubuild.store.blobs import MissingBlob
from ipubuild.store.records import Record
from ipubuild.store.remote.backend import THREADS
from ipubuild.store.remote.download import Downloader
from ipubuild.store.remote.envelope import Envelope, seal, slot, unseal
from ipubuild.store.remote.link import Link
from ipubuild.store.remote.objects import TEXT_LIMIT
from ipubuild.store.remote.settings import Settings
from ipubuild.store.remote.signing import Signer, own_signer
from ipubuild.store.remote.upload import Uploader
from ipubuild.store.store import Store

Pushed = Literal["sent", "already there", "different", "evicted"]


class Remote:
    def __init__(
        self, settings: Settings, store: Store, warn: Callable[[str], None], remark: Callable[[str], None]
    ) -> None:
        self.settings = settings
        self.link = Link(settings, remark)
        self._store = store
        self._warn = warn
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._downloader = Downloader(self.link, store.blobs, self._note_damage)
        self._uploader = Uploader(self.link, store.blobs, self._downloader.damaged)
        self._lookups, self._uploads = ThreadPoolExecutor(2 * THREADS), ThreadPoolExecutor(THREADS)
        self._expected: dict[Key, Future[Record | None]] = {}
        self._publishing: list[Future[None]] = []
        self._lost: set[Digest] = set()  # Asked for, and not to be had.

    @property
    def has_met_damage(self) -> bool:
        return bool(self._downloader.damaged)

    def expect(self, key: Key) -> None:
        """Starts a lookup that will soon be asked for."""
        if key not in self._expected:
            self._expected[key] = self._lookups.submit(self._lookup, key)

    def lookup(self, key: Key) -> Record | None:
        """A trusted record, without its blobs."""
        expected = self._expected.pop(key, None)
        return expected.result() if expected else self._lookup(key)

    def fetch(self, blobs: Sequence[Blob]) -> None:
        """Brings as many of these as it can into the local store."""
        with self._forgiving():
            self._downloader.fetch(blobs)
            self._lost.update(blob.digest for blob in blobs if not self._store.blobs.has(blob))

    def stream(self, blob: Blob) -> Iterator[bytes]:
        """As `fetch`, for a reader that need not wait for the end. A fault ends the bytes early."""
        with self._forgiving():
            yield from self._downloader.stream(blob)

    def publish(self, record: Record) -> None:
        """Offers a new result, and returns at once."""
        if not self.link.fault and not self.link.write_fault:
            self._publishing.append(self._uploads.submit(self._publish, record))

    def finish(self, *, abandon: bool = False) -> None:
        """Waits for the uploads. It may be called more than once."""
        try:
            while self._publishing and not abandon:
                self._publishing.pop().result()
            if self.link.lacks_bucket:
                self._warn_once("fault", f"the remote {self.settings.shown} has no such bucket.")
        except BaseException:
            abandon = True
            raise
        finally:
            if abandon:
                self._warned.add("fault")
                self.link.fault = "the build was interrupted"

    def push(self, record: Record) -> Pushed:
        """Sends the blobs, and then the record. Unlike the others, it raises on a fault."""
        self.link.check(writing=True)
        # What came unchecked from a remote is passed on unsigned.
        signer = self._signer if record.signer != "" else None
        first, theirs = self._find(record.key)
        outranks = signer is not None and theirs is not None and not theirs.signer and not _is_by(first)
        differs = theirs is not None and not _agree(theirs, record)
        if theirs and differs:
            self._warn(
                f"{record.name} is not deterministic: the remote has another result for the same inputs "
                f"(key {record.key[:12]})."
            )
            # The latest verdict stands, and a result whose bytes have gone is of no use to anyone.
            is_stale = record.passed is not None or not self._lost.isdisjoint(stored_digests(theirs.outputs))
            is_equal = not theirs.signer or (signer is not None and signer.public in self.settings.trusted)
            if not outranks and not (is_stale and is_equal):
                return "different"
        elif theirs and not outranks and theirs.outputs != record.outputs:
            return "already there"
        names = []
        if signer and (theirs is None or differs or outranks):
            names.append(slot(record.key, signer.public))
        if first is None or differs or outranks:
            names.append(slot(record.key))

        def write_record() -> None:
            for name in names:
                self.link.put(name, seal(record, signer))

        try:
            self._uploader.send([b for _, b in leaves(record.outputs) if b.inline is None], write_record)
        except MissingBlob:
            return "already there" if theirs and not differs else "evicted"
        if self.settings.trusted and names and not (signer and signer.public in self.settings.trusted):
            self._warn_once(
                "trust",
                "the team will ignore what you upload, as you have no trusted key. Have the key from "
                "`ipubuild keygen` added to trusted_keys, or set IPUBUILD_REMOTE_MODE=read-only.",
            )
        return "sent" if names else "already there"

    @cached_property
    def _signer(self) -> Signer | None:
        return own_signer()

    def _lookup(self, key: Key) -> Record | None:
        with self._forgiving():
            first, record = self._find(key)
            if first and not record:
                self._warn_once(
                    "ignored",
                    f"ignoring records on the remote that no trusted key has signed, such as {key[:12]}.",
                )
            return record
        return None

    def _find(self, key: Key) -> tuple[Envelope | None, Record | None]:
        """What lies in the key's common slot, and the record to believe."""
        trusted = self.settings.trusted
        if (data := self.link.get(slot(key), TEXT_LIMIT)) is None:
            return None, None
        if (first := unseal(data, key)) is None:
            self._note_damage(slot(key))
        elif record := first.accepted(trusted):
            return first, record
        for signer in trusted:
            own = unseal(self.link.get(slot(key, signer), TEXT_LIMIT) or b"", key)
            if own and (record := own.accepted(trusted)):
                return first, record
        return first, None

    def _publish(self, record: Record) -> None:
        with self._forgiving():
            self.push(record)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (BuildError, OSError) as error:
            then = "Building without it" if self.link.fault else "Some results will not be shared"
            self._warn_once("fault", f"the remote {self.settings.shown} failed: {error}. {then}.")

    def _note_damage(self, name: str) -> None:
        self._warn_once(
            "fault", f"the remote {self.settings.shown} gave wrong bytes for {name}. Ignoring them."
        )

    def _warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            if topic not in self._warned:
                self._warned.add(topic)
                self._warn(message)


def _is_by(envelope: Envelope | None) -> bool:
    return envelope is not None and bool(envelope.signer)


def _agree(one: Record, other: Record) -> bool:
    """A verdict's figures may differ from one processor to another."""
    return one.outputs == other.outputs if one.passed is None else one.passed == other.passed
