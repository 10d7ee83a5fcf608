"""Revocations: each withdraws the results that one key got up to some time.

Each is an object of its own under `revocations/`. Builds read only the index, which has them all, so that one
request tells a store of every key that it must drop.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ipubuild.core.store.blob import Key, checked_digest, digest_of
from ipubuild.core.store.records import Revoked, canonical
from ipubuild.core.store.remote.backend import Fault, Unsupported
from ipubuild.core.store.remote.envelope import LATEST_TIME
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import TEXT_LIMIT, compress, decompress
from ipubuild.core.store.remote.signing import Signer, is_believed

FOLDER = "revocations"
INDEX = f"{FOLDER}/index"
VERSION = 1
_PURPOSE = b"revocation\n"  # No record starts like this, so a signature serves for only one of the two.
_MOST_WRITES = 10


class Revocation(NamedTuple):
    key: Key
    until: float
    origin: Mapping[str, Any]
    failures: tuple[float, ...] | None = None

    @property
    def scope(self) -> Revoked:
        return Revoked(self.until, self.failures)


def believed(lines: Iterable[bytes], trusted: tuple[str, ...]) -> dict[Key, Revocation]:
    """The latest for each key."""
    found = filter(None, (_decode(line, trusted) for line in lines))
    return {revocation.key: revocation for revocation in sorted(found, key=lambda each: each.until)}


def publish(link: Link, revocation: Revocation, signer: Signer | None) -> None:
    body = canonical(revocation._asdict() | {"version": VERSION})
    line = f"{signer.sign(_PURPOSE + body) if signer else ''}\t".encode() + body
    link.put(f"{FOLDER}/{digest_of(line)}", line)
    complete_index(link, [line])


def complete_index(link: Link, lines: Iterable[bytes] = ()) -> None:
    """Two writers may overwrite each other, so each checks afterwards that the index has every object."""
    for _ in range(_MOST_WRITES):
        index = read_index(link)
        wanted = {*(index or ()), *lines, *_unindexed(link, index or set())}
        if index == wanted:
            return
        body = b"\n".join(sorted(wanted))
        if len(text := f"{digest_of(body)}\n".encode() + body) > TEXT_LIMIT:
            raise Fault(f"its index of revocations is full, at {TEXT_LIMIT >> 20} MiB")
        link.put(INDEX, compress(text))
    raise Fault("it does not keep the index of revocations that it is sent")


def is_index_complete(link: Link) -> bool:
    return (index := read_index(link)) is not None and not _unindexed(link, index)


def read_index(link: Link) -> set[bytes] | None:
    """None if it is damaged."""
    if (frame := link.get(INDEX, TEXT_LIMIT)) is None:
        return set()
    checksum, _, body = (decompress(frame, TEXT_LIMIT) or b"").partition(b"\n")
    return set(body.splitlines()) if checksum == digest_of(body).encode() else None


def _unindexed(link: Link, index: set[bytes]) -> list[bytes]:
    with suppress(Unsupported):
        names = {row.name for row in link.listing(FOLDER) if len(row.name) == 64} - set(map(digest_of, index))
        lines = {name: link.get(f"{FOLDER}/{name}", TEXT_LIMIT) or b"" for name in names}
        return [
            line for name, line in lines.items() if digest_of(line) == name and len(line.splitlines()) == 1
        ]
    return []


def _decode(line: bytes, trusted: tuple[str, ...]) -> Revocation | None:
    signature, _, body = line.partition(b"\t")
    with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        fields = json.loads(body)
        found = Revocation(Key(checked_digest(fields["key"])), float(fields["until"]), dict(fields["origin"]))
        if "failures" in fields:
            found = found._replace(failures=tuple(map(float, fields["failures"])))
        if fields["version"] == VERSION and 0 <= found.until < LATEST_TIME:
            return found if is_believed(_PURPOSE + body, signature.decode(), trusted) else None
    return None
