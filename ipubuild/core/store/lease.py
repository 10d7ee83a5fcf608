"""Leases: what a live process is using, which collection must leave alone.

Each user of a store has a folder under `sessions/` for its temporary files. In it, `lease` lists the keys
and digests in use, and is locked for as long as its owner lives. Collection holds the gate exclusively;
adding to a lease holds it shared. So a name is either leased before a collection starts, or after it ends.
"""

import fcntl
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ipubuild.core.store.disk import Disk, remove, unique_name

OUTSIDE = "outside"  # In a session's folder, a file with the path of its folder outside the project.
QUIET = 2.0  # Seconds of waiting for the gate that need no word.


@contextmanager
def gate(disk: Disk, *, shared: bool = False) -> Iterator[None]:
    """A reader-writer lock, which filelock does not offer on flock. Every build takes it, even a no-op."""
    descriptor = disk.open(disk.gate, os.O_RDWR)
    try:
        _lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, disk.gate)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(descriptor: int, kind: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        line = f"wait  for {path}, which another build holds while it tidies the store\n"
        timer = threading.Timer(QUIET, sys.stderr.write, [line])
        timer.start()
        try:
            fcntl.flock(descriptor, kind)
        finally:
            timer.cancel()


@dataclass(frozen=True)
class Lease:
    """It can be handed to a worker process."""

    disk: Disk
    folder: Path
    outside: Path  # For temporary folders that must not lie in the project.

    @cached_property
    def file(self) -> Path:
        return self.folder / "lease"

    def hold(self, names: Iterable[str]) -> None:
        with gate(self.disk, shared=True), io.FileIO(self.file, "a") as file:
            file.write("".join(f"{name}\n" for name in names).encode())

    def size(self) -> int:
        """It grows with each `hold`."""
        return self.file.stat().st_size

    def clear(self) -> None:
        os.truncate(self.file, 0)


def begin(disk: Disk, work: Path) -> tuple[Lease, int]:
    """A new lease, and the descriptor that keeps it alive."""
    folder = disk.root / "sessions" / unique_name()
    with gate(disk, shared=True):
        descriptor = disk.open(folder / "lease", os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return Lease(disk, folder, work / _outside_name(folder)), descriptor


def survey(disk: Disk) -> tuple[list[Path], list[Path]]:
    """The folders of live sessions and of dead ones. Call it while holding the gate."""
    live: list[Path] = []
    dead: list[Path] = []
    for folder in disk.root.glob("sessions/*"):
        (live if _is_locked(folder / "lease") else dead).append(folder)
    return live, dead


def sweep(disk: Disk) -> set[str]:
    """Clears up after dead sessions, and returns all that live ones hold. Call it while holding the gate."""
    live, dead = survey(disk)
    for folder in dead:
        _clear_up(folder)
    if not live:
        remove(disk.root / "locks")
    return {name for folder in live for name in (folder / "lease").read_text().split()}


def _clear_up(session: Path) -> None:
    with suppress(OSError):
        if (outside := Path(os.fsdecode((session / OUTSIDE).read_bytes()))).name == _outside_name(session):
            remove(outside)
    remove(session)


def _outside_name(session: Path) -> str:
    return f"ipubuild-{session.name}"


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
