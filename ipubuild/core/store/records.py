"""Records: what a key gave. Each is one file in a pool's folder, whose mtime is its last use."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core import observed
from ipubuild.core.store.blob import (
    Blob,
    Key,
    Tree,
    digest_of,
    is_portable,
    leaves,
    tree_from_json,
    tree_to_json,
)
from ipubuild.core.store.lease import Lease, gate
from ipubuild.core.store.redaction import redacted

VERSION = 1
# These are written only if they are set, so that a record without them encodes as it was signed.
_OPTIONAL = (
    "log",
    "origin",
    "contradicted",
    "signature",
    "checkout",
    "failures",
    "secret",
    "heard",
    "harness",
    "figures",
    "cpu_seconds",
)
# In a manifest: why the result cannot be used again, and that it was made on what an earlier run had left.
DOUBT, OLD_STATE = "doubt", "state"
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def canonical(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def key_of(manifest: dict[str, str]) -> Key:
    return Key(digest_of(canonical(redacted(manifest))))


class Revoked(NamedTuple):
    until: float = 0  # A run that began by this time may have met the fault.
    failures: tuple[float, ...] | None = None  # Those that the revoker knew of. Release 0.2 lists none.


@dataclass(frozen=True)
class Record:
    key: Key
    manifest: dict[str, str]
    outputs: Tree
    name: str  # Of the stage that first made it. This field and those below are for people.
    created: float
    seconds: float
    peak_rss: int
    shared: bool = True
    passed: bool | None = None  # Set for a verdict.
    summary: str = ""  # A verdict's, or else the stage's warning.
    signer: str | None = None  # If it came from a remote: the trusted key that had signed it, or else "".
    log: Blob | None = None  # What the stage printed. The result stands without it.
    origin: Mapping[str, Any] = field(default_factory=dict)  # See origin.py.
    contradicted: float | None = None  # For a flaky verdict: when the same inputs last got the opposite one.
    signature: str = ""  # If it came from a remote: the public key and the signature that it came with.
    checkout: str = ""  # If it was made with this store: which checkout made it.
    failures: tuple[float, ...] = ()  # For a verdict: the other failures that it knows of. See verdicts.py.
    heard: float | None = None  # The time of the revocation that its run knew of, or 0. Release 0.2 has none.
    secret: str = ""  # The name of a secret that its outputs or its facts hold.
    harness: Mapping[str, str] = field(default_factory=dict)  # For a verdict with a subject: its other files.
    figures: Mapping[str, float] = field(default_factory=dict)  # What the run measured.
    cpu_seconds: float | None = None  # Like `peak_rss`, with its children's. Release 0.2 has none.

    @property
    def began(self) -> float:
        return self.created - self.seconds

    def falls_to(self, revoked: Revoked) -> bool:
        """Says whether a revocation covers it. Dates decide only for what release 0.2 wrote."""
        if self.heard is None or revoked.failures is None:
            return self.began <= revoked.until
        if self.passed is False:
            return {self.created, *self.failures} <= set(revoked.failures)
        return self.heard < revoked.until

    @property
    def may_be_shared(self) -> bool:
        """Whatever its stage says. A run can turn out to be unfit for the team."""
        is_sure = DOUBT not in self.manifest and OLD_STATE not in self.manifest
        return is_sure and not self.secret and is_portable(self.outputs)

    def stored(self) -> list[Blob]:
        """Its outputs and its log, less what is inline."""
        blobs = [*(blob for _, blob in leaves(self.outputs)), self.log]
        return [blob for blob in blobs if blob and blob.inline is None]

    def encode(self) -> bytes:
        """A line with the checksum of the rest, then JSON."""
        fields = vars(self) | {"version": VERSION, "outputs": tree_to_json(self.outputs)}
        fields["log"] = self.log and tree_to_json(self.log)
        body = canonical(
            {name: value for name, value in fields.items() if value or value == 0 or name not in _OPTIONAL}
        )
        return f"{digest_of(body)}\n".encode() + body

    @staticmethod
    def decode(data: bytes, key: Key) -> "Record | None":
        """None unless the data is a sound record of this very key."""
        body = memoryview(data)[(start := data.find(b"\n") + 1) :]  # Very many small files make it large.
        if data[:start] != f"{digest_of(body)}\n".encode():
            return None
        try:
            fields = json.loads(str(body, "utf-8"))
            if fields["version"] != VERSION or fields["key"] != key:
                return None
            fields["outputs"] = tree_from_json(fields["outputs"])
            fields["log"] = tree_from_json(fields["log"]) if "log" in fields else None
            fields["failures"] = tuple(map(float, fields.get("failures", ())))
            return Record(**{name: fields[name] for name in Record.__dataclass_fields__ if name in fields})
        except (ValueError, TypeError, LookupError):
            return None


class Records:
    def __init__(self, lease: Lease, pools: list[str], trusted: tuple[str, ...] = ()) -> None:
        self.lease = lease
        self.root = lease.disk.root / "records"
        self.pools = pools
        self.revoked: dict[Key, Revoked] = {}
        self.dropped: set[Key] = set()
        self._trusted = trusted

    def path(self, key: Key, pool: str) -> Path:
        return self.root.joinpath(pool, key)

    def find(self, key: Key, pool: str) -> Record | None:
        """Looks in `pool` and then in the others, and leaves no trace."""
        for candidate in sorted(self._pools_with(key), key=lambda other: other != pool):
            if record := self._believed(self.read(f"{self.root}/{candidate}/{key}")):
                return record
        return None

    def use(self, key: Key, pool: str) -> Record | None:
        """Leases a key with its blobs, and renews the life of its record in `pool`."""
        self.lease.hold([key])
        observed.stored(path := f"{self.root}/{pool}/{key}", data := _content(path))
        if record := self._believed(Record.decode(data, key)):
            self.renew(key, pool)
        return record

    def renew(self, key: Key, pool: str) -> None:
        with suppress(OSError):
            observed.renew(f"{self.root}/{pool}/{key}")

    def put(self, record: Record, pool: str, *, durable: bool = True) -> int:
        """Call it once the blobs are stored. Copies in other pools follow. It returns the record's size."""
        self.lease.hold([record.key])
        data, durable = record.encode(), durable and record.signer is None  # A remote's can be fetched again.
        for name in {pool, *self._pools_with(record.key)}:
            self.lease.disk.write(
                path := self.path(record.key, name), data, self.lease.folder, durable=durable
            )
            observed.forget("stored", path)
        return len(data)

    def revoke(self, times: Mapping[Key, Revoked]) -> None:
        """Drops the results that these revocations cover."""
        self.revoked = {**self.revoked, **times}  # A new object, by which readers know that there is news.
        paths = [self.path(key, pool) for key in times for pool in self._pools_with(key)]
        with gate(self.lease.disk, shared=True):
            for path in paths:
                if (record := self.read(path)) and self.is_revoked(record):
                    path.unlink(missing_ok=True)
                    self.dropped.add(record.key)

    def is_revoked(self, record: Record) -> bool:
        return record.key in self.revoked and record.falls_to(self.revoked[record.key])

    def files(self) -> Iterator[Path]:
        return self.root.glob("*/*")

    def _pools_with(self, key: Key) -> list[str]:
        """Each miss asks this more than once, and most pools of most stores are empty."""
        with suppress(FileNotFoundError):
            used = os.listdir(self.root)  # noqa: PTH208
            return [
                pool
                for pool in self.pools
                if pool in used and os.access(f"{self.root}/{pool}/{key}", os.F_OK)
            ]
        return []

    def _believed(self, record: Record | None) -> Record | None:
        """What was fetched before the trusted keys were listed, or under one since removed, is a miss."""
        if record is None or self.is_revoked(record):
            return None
        return None if self._trusted and record.signer not in (None, *self._trusted) else record

    @staticmethod
    def read(path: Path | str) -> Record | None:
        return Record.decode(_content(path), Key(os.fspath(path).rpartition("/")[2]))


def _content(path: Path | str) -> bytes:
    try:
        with io.FileIO(path) as file:
            return file.readall()
    except FileNotFoundError:
        return b""
