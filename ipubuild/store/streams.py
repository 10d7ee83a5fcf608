"""Reads, hashes and writes files a chunk at a time, on a second thread where the size repays it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from ipubuild.store.blob import Digest

CHUNK = 1 << 20
LARGE = 16 << 20


def file_chunks(path: Path, size: int = CHUNK) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(size):
            yield chunk


def file_digest(path: Path) -> Digest:
    """A memory map would be quicker, but a file cut short under one kills the process."""
    is_large = path.stat().st_size > LARGE
    hasher = blake3(max_threads=2 if is_large else 1)
    for chunk in file_chunks(path, LARGE // 2 if is_large else CHUNK):
        hasher.update(chunk)
    return Digest(hasher.hexdigest())


def synced_digest(path: Path) -> Digest:
    """Hashes a file while it goes to the disk."""
    from concurrent.futures import ThreadPoolExecutor

    with path.open("rb") as file, ThreadPoolExecutor(1) as thread:
        synced = thread.submit(os.fsync, file.fileno())
        digest = file_digest(path)
        synced.result()
    return digest


def write_behind(file: BinaryIO, chunks: Iterable[bytes]) -> None:
    """Writes each chunk while the next is read and checked."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        written = thread.submit(file.write, b"")
        for chunk in chunks:
            written, earlier = thread.submit(file.write, chunk), written
            earlier.result()
        written.result()
