"""Notes are small JSON files in the store that can be lost without harm, so a damaged one reads as empty."""

import json
from contextlib import suppress
from typing import Any

from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.lease import Lease


def read_note(lease: Lease, name: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        checksum, _, body = (lease.disk.root / name).read_bytes().partition(b"\n")
        if checksum == digest_of(body).encode():
            return dict(json.loads(body))
    return {}


def write_note(lease: Lease, name: str, content: dict[str, Any]) -> None:
    body = json.dumps(content).encode()
    data = f"{digest_of(body)}\n".encode() + body
    with suppress(OSError):
        lease.disk.write(lease.disk.root / name, data, lease.folder, durable=False)
