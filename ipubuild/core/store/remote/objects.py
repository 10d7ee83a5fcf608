"""A blob on a remote: `chunks/DIGEST`, its bytes, or `lists/DIGEST`, the blobs that it is made of."""

import json
from collections.abc import Iterable, Iterator, Sequence

import zstandard

from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import Blob, checked_digest, digest_of
from ipubuild.core.store.records import canonical

CHUNKS, LISTS = "chunks", "lists"
CHUNK_SIZE = 4 << 20  # Part of the format: a reader looks for a chunk only if the blob is no larger.
TEXT_LIMIT = 64 << 20  # For a list, a slot or the index of revocations, compressed or not.
DEPTH = 16  # Of lists within lists.


class TooLarge(BuildError):
    """Readers would refuse it, so it was not written."""


def cut(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts a stream into chunks by its content, so that an insertion changes only those around it."""
    from pyfastcdc import FastCDC

    cutter = FastCDC(CHUNK_SIZE // 2, min_size=CHUNK_SIZE // 4, max_size=CHUNK_SIZE)
    held = bytearray()
    for piece in pieces:
        held += piece
        while len(held) > CHUNK_SIZE:
            yield (chunk := bytes(next(cutter.cut_buf(held[:CHUNK_SIZE])).data))
            del held[: len(chunk)]
    if held:
        yield bytes(held)


def compress(data: bytes) -> bytes:
    return zstandard.compress(data, 3)


def decompress(frame: bytes, limit: int) -> bytes | None:
    """None unless the frame is sound, and states a size within the limit. zstd holds it to that size."""
    try:
        return zstandard.decompress(frame) if 0 < zstandard.frame_content_size(frame) <= limit else None
    except zstandard.ZstdError:
        return None


def frame_limit(size: int) -> int:
    """More than zstd makes of bytes that do not compress."""
    return size + size // 128 + 1024


def decode_chunk(frame: bytes, blob: Blob) -> bytes | None:
    data = decompress(frame, blob.size)
    return data if data is not None and digest_of(data) == blob.digest else None


def encode_list(parts: Sequence[Blob]) -> bytes:
    return canonical([[part.digest, part.size] for part in parts])


def decode_parts(data: bytes) -> list[Blob]:
    """Nothing, unless it is a list of blobs of which none is empty."""
    try:
        parts = [Blob(checked_digest(digest), int(size)) for digest, size in json.loads(data)]
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return []
    return parts if all(part.size > 0 for part in parts) else []


def decode_list(data: bytes, whole: Blob) -> list[Blob] | None:
    """The sizes must add up. Whether the bytes do is known only when the whole is read."""
    parts = decode_parts(data)
    is_sound = all(part.size < whole.size and part.digest != whole.digest for part in parts)
    return parts if is_sound and sum(part.size for part in parts) == whole.size else None
