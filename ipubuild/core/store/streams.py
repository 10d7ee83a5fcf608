"""Reads, hashes and clones files, with a second thread where the size repays it."""

import fcntl
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from ipubuild.core.store.blob import Digest

CHUNK = 1 << 20
LARGE = 16 << 20
_FICLONE = 0x40049409  # From linux/fs.h. Python has it from 3.12.


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def gathered(chunks: Iterable[bytes]) -> bytes:
    """Joins chunks without holding them all beside the result."""
    buffer = io.BytesIO()
    buffer.writelines(chunks)
    return buffer.getvalue()


def file_digest(path: Path) -> Digest:
    """A memory map would be quicker, but a file cut short under one kills the process."""
    hasher, chunks = blake3(), file_chunks(path)
    for chunk in read_ahead(chunks) if path.stat().st_size > LARGE else chunks:
        hasher.update(chunk)
    return Digest(hasher.hexdigest())


def section_digests(path: Path, starts: Mapping[int, str | None], threads: int) -> dict[str, Digest]:
    """Of each label followed by its bytes, by "START STOP LABEL". They cover all but the labels of None."""
    from concurrent.futures import ThreadPoolExecutor

    def digest(start: int, stop: int) -> tuple[str, Digest]:
        if (label := starts.get(start, "")) is None:
            return f"{start} {stop}", Digest("")
        hasher = blake3(label.encode())
        with path.open("rb") as file:
            file.seek(start)
            for at in range(start, stop, CHUNK):
                hasher.update(file.read(min(CHUNK, stop - at)))
        return f"{start} {stop} {label}", Digest(hasher.hexdigest())

    size = path.stat().st_size
    cuts = sorted({0, size, *(start for start in starts if 0 < start < size)})
    with ThreadPoolExecutor(threads) as pool:
        return dict(pool.map(digest, cuts, cuts[1:]))


def synced_digest(path: Path) -> Digest:
    """Hashes a file while it goes to the disk."""
    from concurrent.futures import ThreadPoolExecutor

    with path.open("rb") as file, ThreadPoolExecutor(1) as thread:
        synced = thread.submit(os.fsync, file.fileno())
        digest = file_digest(path)
        synced.result()
    return digest


def read_ahead(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same chunks. Another thread gets each while the one before is in use."""
    from concurrent.futures import ThreadPoolExecutor

    rest = iter(chunks)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, rest, None)
        while (chunk := coming.result()) is not None:
            coming = thread.submit(next, rest, None)
            yield chunk


def uncache(path: Path) -> None:
    """Frees the memory that caches a large file which is about to be replaced, for its successor to reuse.

    In a virtual machine, memory that has long been free can take four times as long to fill.
    """
    with suppress(OSError):
        if sys.platform == "linux" and path.is_file() and path.stat().st_size > LARGE:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reflink(source: Path, file: BinaryIO) -> bool:
    """Has an empty file share the source's blocks until either is written, if the file system can."""
    with suppress(OSError), source.open("rb") as original:
        if sys.platform == "linux":
            fcntl.ioctl(file, _FICLONE, original.fileno())
            return True
    return False
