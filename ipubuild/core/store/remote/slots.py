"""What a slot under `results/` holds: an envelope, or the list of its chunks if it is too large for one.

Small files travel inside their record, so very many of them make it large. The signature is in the chunks.
"""

import threading
from itertools import chain
from typing import NamedTuple

from ipubuild.core.store.blob import Blob, Key, digest_of
from ipubuild.core.store.remote import objects
from ipubuild.core.store.remote.envelope import Envelope, parse, seal, unseal
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import CHUNK_SIZE, CHUNKS, TEXT_LIMIT, TooLarge

SLOT_LIMIT = TEXT_LIMIT  # Whatever an earlier release can read stays in the form that it knows.
# Anyone who can write to the remote can make a reader unpack this much, and parse this many values.
RECORD_LIMIT = 1 << 30
MOST_VALUES = 1 << 24
_MOST_CHUNKS = 1 + RECORD_LIMIT // (CHUNK_SIZE // 4)


class Packed(NamedTuple):
    slot: bytes
    chunks: list[bytes]


class Content(NamedTuple):
    envelope: Envelope | None  # None if the slot or one of its chunks is damaged, or a chunk is missing.
    chunks: list[Blob]


def pack(body: bytes, signature: str) -> Packed:
    """Raises TooLarge for a record that readers would refuse."""
    line = f"{signature}\n".encode()
    if (size := len(line) + len(body)) <= SLOT_LIMIT:
        return Packed(seal(body, signature), [])
    if size > RECORD_LIMIT or _has_too_many_values(body):
        raise TooLarge(
            f"its record is above the limit of {RECORD_LIMIT >> 20:,} MiB or {MOST_VALUES:,} values. "
            "Have the stage put its small files in an archive"
        )
    pieces = (body[at : at + CHUNK_SIZE] for at in range(0, len(body), CHUNK_SIZE))
    chunks = list(objects.cut(chain([line], pieces)))
    return Packed(objects.encode_list([Blob(digest_of(chunk), len(chunk)) for chunk in chunks]), chunks)


class Slots:
    def __init__(self, link: Link, damaged: set[str]) -> None:
        """The name of each damaged chunk is added to `damaged`."""
        self._link, self._damaged = link, damaged
        self._unpacking = threading.Lock()  # One large record at a time bounds the memory.

    def read(self, name: str, key: Key) -> Content | None:
        """None if the slot is empty."""
        if (data := self._link.get(name, TEXT_LIMIT)) is None:
            return None
        if not (data.startswith(b"[") and (chunks := objects.decode_parts(data))):
            return Content(unseal(data, key), [])
        sizes = [chunk.size for chunk in chunks]
        if len(sizes) > _MOST_CHUNKS or max(sizes) > CHUNK_SIZE or sum(sizes) > RECORD_LIMIT:
            return Content(None, [])
        with self._unpacking:
            line, _, body = self._joined(chunks).partition(b"\n")
            return Content(None if _has_too_many_values(body) else parse(line, body, key), chunks)

    def _joined(self, chunks: list[Blob]) -> bytes:
        pieces = self._link.map(self._chunk, chunks)
        return b"".join(pieces) if all(pieces) else b""

    def _chunk(self, chunk: Blob) -> bytes:
        name = f"{CHUNKS}/{chunk.digest}"
        if (frame := self._link.get(name, objects.frame_limit(chunk.size))) is None:
            return b""
        if (data := objects.decode_chunk(frame, chunk)) is None:
            self._damaged.add(name)
        return data or b""


def _has_too_many_values(body: bytes) -> bool:
    """Each value of JSON follows one of these marks, and can take far more memory than its text."""
    return sum(map(body.count, b",:[")) > MOST_VALUES
