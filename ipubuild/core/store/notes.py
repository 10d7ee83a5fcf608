"""Notes are small JSON files in the store that can be lost without harm, so a damaged one reads as empty."""

import json
from contextlib import suppress
from typing import Any

from ipubuild.core import observed
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.lease import Lease

# A part and its reader, which is no stage. A narrow build reads the history itself, to see what has changed.
_HISTORY = "history", "*"


def read_note(lease: Lease, name: str) -> dict[str, Any]:
    return decoded(encoded_note(lease, name))


def encoded_note(lease: Lease, name: str, *, is_observed: bool = False) -> bytes:
    """A note `is_observed` if it can give a build something to do."""
    path, data = lease.disk.root / name, b""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
    if is_observed:
        with observed.apart(*_HISTORY):
            observed.stored(path, data)
    return data


def decoded(data: bytes) -> dict[str, Any]:
    checksum, _, body = data.partition(b"\n")
    return dict(json.loads(body)) if checksum == digest_of(body).encode() else {}


def write_note(lease: Lease, name: str, content: dict[str, Any], *, is_observed: bool = False) -> None:
    body = json.dumps(content).encode()
    data = f"{digest_of(body)}\n".encode() + body
    with suppress(OSError):
        lease.disk.write(path := lease.disk.root / name, data, lease.folder, durable=False)
        if is_observed:
            with observed.apart(*_HISTORY):
                observed.forget("stored", path)
                observed.stored(path, data)
