"""A build's view of the shared cache. It deals with its own faults: none of them may fail a build."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from ipubuild.core.errors import BuildError
from ipubuild.core.store import leads, verdicts
from ipubuild.core.store.blob import Blob, Digest, Key, Tree, stored_digests
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.records import Record
from ipubuild.core.store.remote.backend import THREADS
from ipubuild.core.store.remote.choice import Outcome, choose
from ipubuild.core.store.remote.download import Downloader
from ipubuild.core.store.remote.latest import Latest
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import TooLarge
from ipubuild.core.store.remote.results import Results, standing
from ipubuild.core.store.remote.settings import Settings
from ipubuild.core.store.remote.signing import signer_of
from ipubuild.core.store.remote.slots import Packed, Slots, pack
from ipubuild.core.store.remote.upload import Uploader
from ipubuild.core.store.store import Store


class Remote:
    def __init__(
        self, settings: Settings, store: Store, warn: Callable[[str], None], remark: Callable[[str], None]
    ) -> None:
        self.settings = settings
        self.link = Link(settings, remark)
        self.latest = Latest(self.link)
        self._store = store
        self._warn = warn
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._downloader = Downloader(self.link, store.blobs, self._note_damage)
        self._uploader = Uploader(self.link, store.blobs, self._downloader.damaged)
        slots = Slots(self.link, self._downloader.damaged)
        self.results = Results(self.link, slots, settings, store.records, self._note_damage)
        self._lookups, self._uploads = ThreadPoolExecutor(2 * THREADS), ThreadPoolExecutor(THREADS)
        self._expected: dict[Key, Future[Record | None]] = {}
        self._publishing: list[Future[None]] = []
        self._lost: set[Digest] = set()  # Asked for, and not to be had.

    @property
    def has_met_damage(self) -> bool:
        return bool(self._downloader.damaged)

    def contact(self) -> str:
        """Has the store drop what was revoked, once in a build. Returns why it could not be asked, if so."""
        with self._forgiving():
            self.results.revocations()
        return self.link.fault or self.results.fault or self.results.absence

    def expect(self, key: Key, then: Callable[[Record], Iterable[Key]] = lambda _: ()) -> None:
        """Starts a lookup that will soon be asked for, and `then` those that its record leads to."""

        def look_up() -> Record | None:
            record = self._lookup(key)
            for further in then(record) if record else ():
                self.expect(further)
            return record

        if key not in self._expected:
            self._expected[key] = self._lookups.submit(look_up)

    def lookup(self, key: Key) -> Record | None:
        """A trusted record, without its blobs."""
        expected = self._expected.pop(key, None)
        return expected.result() if expected else self._lookup(key)

    def fetch(self, blobs: Sequence[Blob]) -> None:
        """Brings as many of these as it can into the local store."""
        with self._forgiving():
            self.results.revocations()
            self._downloader.fetch(blobs)
            self._lost.update(blob.digest for blob in blobs if not self._store.blobs.has(blob))

    def stream(self, blob: Blob) -> Iterator[bytes]:
        """As `fetch`, for a reader that need not wait for the end. A fault ends the bytes early."""
        with self._forgiving():
            self.results.revocations()
            yield from self._downloader.stream(blob)

    def note_similar(self, outputs: Tree, earlier: Tree) -> None:
        """A download of these outputs can take the chunks that a stage's earlier ones have too."""
        self._downloader.note_similar(outputs, earlier)

    def publish(self, record: Record, stage: str) -> None:
        """Offers a new result, and does not wait for its upload."""
        self.contact()
        if not (self.link.fault or self.results.fault or self.link.write_fault):
            self._publishing.append(self._uploads.submit(self._publish, record, stage))

    def send(self, blobs: Sequence[Blob]) -> None:
        """Uploads blobs that no record names. It raises on a fault."""
        self.link.check(writing=True)
        self._uploader.send(blobs, lambda: None)

    def finish(self, *, abandon: bool = False) -> None:
        """Waits for the uploads. It may be called more than once."""
        try:
            while self._publishing and not abandon:
                self._publishing.pop().result()
            if self.link.absence:
                self._warn_once("fault", f"the remote {self.settings.shown} failed: {self.link.absence}.")
        except BaseException:
            abandon = True
            raise
        finally:
            if abandon:
                self._warned.add("fault")
                self.link.abandon()

    def push(self, record: Record, stage: str = "") -> Outcome | Literal["too large"]:
        """Sends the blobs, and then the record. Unlike the others, it raises on a fault."""
        self.link.check(writing=True)
        present, trusted = self.results.present(record.key), self.settings.trusted
        if self._store.records.is_revoked(record):
            return "superseded"
        self._warn_if_disputed(record)
        if is_lead := leads.is_lead(record):
            record = leads.merged(record, standing(present))
        if record.passed is not None and record.signer is None:
            record = verdicts.informed(record, present.believed)
        body, signature = self.results.signed(record)
        if not is_lead and (theirs := standing(present)):
            present = present._replace(lacks_bytes=not self._lost.isdisjoint(stored_digests(theirs.outputs)))
            self._warn_if_different(record, theirs)
        outcome, slots = choose(record, present, signer_of(signature), trusted)
        if not slots and all(each.outputs != record.outputs for each in present.believed):
            return outcome
        try:
            self._upload(record, slots, pack(body, signature) if slots else Packed(b"", []))
        except MissingBlob:
            return "evicted" if slots else outcome
        except TooLarge as error:
            self._warn_once(f"large {record.key}", f"{stage or record.name} is not shared, as {error}.")
            return "too large"
        if not trusted or signer_of(signature) in trusted:
            if not is_lead:
                self.latest.offer(stage or record.name, record)
        elif slots and record.signer is None:
            self._warn_once(
                "trust",
                "the team will ignore what you upload, as you have no trusted key. Have the key from "
                "`ipubuild keygen` added to trusted_keys, or set IPUBUILD_REMOTE_MODE=read-only.",
            )
        return outcome

    def _upload(self, record: Record, slots: Sequence[str], packed: Packed) -> None:
        def write_record() -> None:
            for name in slots:
                self.link.put(name, packed.slot)

        lacks_log = record.log and not self._store.blobs.is_sound(record.log)
        blobs = (replace(record, log=None) if lacks_log else record).stored()
        self._uploader.send(blobs, write_record, packed.chunks)

    def _warn_if_different(self, ours: Record, theirs: Record) -> None:
        """A verdict's figures may differ from one processor to another."""
        where = f"for the same inputs (key {ours.key[:12]})"
        if ours.passed is None and ours.outputs != theirs.outputs:
            self._warn(f"{ours.name} is not deterministic: the remote has another result {where}.")
        elif ours.passed != theirs.passed and not ours.contradicted:
            self._warn(f"{ours.name} is flaky: the remote has the opposite verdict {where}.")

    def _lookup(self, key: Key) -> Record | None:
        with self._forgiving():
            present = self.results.present(key)
            if present.common != "free" and not present.believed:
                self._warn_once(
                    "ignored",
                    f"ignoring records on the remote that no trusted key has signed, such as {key[:12]}.",
                )
            if record := standing(present):
                self._warn_if_disputed(record)
            return record
        return None

    def _warn_if_disputed(self, record: Record) -> None:
        if self.results.is_disputed(record):
            self._warn_once(
                f"disputed {record.key}",
                f"{record.name} (key {record.key[:12]}) was revoked, but by no trusted key, so it stands. "
                "If it is bad, revoke it again with a trusted key.",
            )

    def _publish(self, record: Record, stage: str) -> None:
        with self._forgiving():
            self.push(record, stage)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (BuildError, OSError) as error:
            is_useless = self.link.fault or self.results.fault
            then = "Building without it" if is_useless else "Some results will not be shared"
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
