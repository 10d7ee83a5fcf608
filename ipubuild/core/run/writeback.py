"""Sends a command's large outputs to the disk as they grow, so that the store has little left to sync."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ipubuild.core.errors import prefixed
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs

SYNC_EVERY = 0.05  # Seconds.


@contextmanager
def writing_back(outputs: Sequence[Path], blobs: Blobs) -> Iterator[None]:
    """The system reports a failed write to only one sync, so an error here fails the stage."""
    has_ended = threading.Event()

    def keep_syncing() -> None:
        while not has_ended.wait(SYNC_EVERY):
            for path in outputs:
                _sync(path, blobs)

    with ThreadPoolExecutor(1) as thread:
        syncing = thread.submit(keep_syncing)
        try:
            yield
        finally:
            has_ended.set()
    with prefixed(CANNOT_WRITE, OSError):
        syncing.result()


def _sync(path: Path, blobs: Blobs) -> None:
    try:
        if not blobs.can_adopt(path):
            return
        file = path.open("rb")
    except OSError:  # The command has yet to make it, or has just moved it.
        return
    with file:
        os.fsync(file.fileno())
