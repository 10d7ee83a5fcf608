"""Relative paths, atomic writes outside the store, and exclusive locks. Internal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipubuild.errors import BuildError

POLL_EVERY = 0.01  # Seconds.


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it starts from."""
    return not name.startswith("/") and ".." not in name.split("/") and "\0" not in name


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    """A reader sees the old file or the new one. If `durable`, that also holds after a power cut."""
    aside = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with aside.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            aside.replace(path)
        finally:
            aside.unlink(missing_ok=True)
    except OSError as error:
        raise BuildError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def locked(descriptor: int) -> Iterator[int]:
    """Locks an open file, and closes it afterwards. If we are killed, a child that has it keeps the lock."""
    import filelock  # A no-op takes no such lock, and the import would add a tenth to its time.

    try:
        filelock.lock_descriptor(descriptor, poll_interval=POLL_EVERY)
        yield descriptor
    finally:
        filelock.unlock_descriptor(descriptor)
        os.close(descriptor)
