"""The one place that creates a store's files, folders and locks, and so sets their modes."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

LAYOUT = "v1"


def unique_name() -> str:
    return os.urandom(8).hex()


def remove(path: Path) -> None:
    """Removes a file or a whole folder, however deep, even one that a tool left read-only."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    with suppress(OSError, RecursionError):
        shutil.rmtree(path)
        return  # A folder that is there now is another build's.
    # Each folder moves to the top before it is emptied, so no path grows long.
    folders = [path]
    for folder in folders:
        children = []
        with suppress(OSError):
            folder.chmod(0o700)
        with suppress(OSError):
            children = list(folder.iterdir())
        for child in children:
            with suppress(OSError):
                if child.is_symlink() or not child.is_dir():
                    child.unlink()
                else:
                    folders.append(child)
                    child.chmod(0o700)
                    folders[-1] = child.rename(path / unique_name())
    for folder in reversed(folders):
        with suppress(OSError):
            folder.rmdir()


def size_of(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:  # A live session replaced or dropped it.
        return 0


class Survey(NamedTuple):
    size: int
    newest: int  # The latest time of anything in it, in nanoseconds.
    stamp: int  # It changes if a file comes, goes or is written.


def survey(folder: Path) -> Survey:
    """It leaves out what cannot be read, or lies too deep to have a path."""
    size, newest, stamp, pending = 0, 0, 0, [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as children:
            for child in children:
                status = child.stat(follow_symlinks=False)
                size, newest = size + status.st_size, max(newest, status.st_mtime_ns)
                stamp += status.st_size + status.st_mtime_ns
                pending += [child.path] if stat.S_ISDIR(status.st_mode) else []
    return Survey(size, newest, stamp)


class Disk:
    """Everything takes the permissions of the store's top folder, whatever the writer's umask."""

    def __init__(self, top: Path) -> None:
        top.mkdir(parents=True, exist_ok=True)
        self.folder_mode = stat.S_IMODE(top.stat().st_mode) & ~stat.S_ISVTX
        self.file_mode = self.folder_mode & 0o666
        self.root = self.folder(top / LAYOUT)
        self.gate = self.root / "gate.lock"

    def folder(self, path: Path) -> Path:
        if not path.is_dir():
            self.folder(path.parent)
            with suppress(FileExistsError):
                path.mkdir()
                path.chmod(self.folder_mode)
        return path

    def open(self, path: Path, flags: int) -> int:
        """Opens a file, creating it if need be."""
        while True:
            with suppress(FileNotFoundError):
                return os.open(path, flags)
            self.folder(path.parent)
            with suppress(FileExistsError):
                descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
                os.fchmod(descriptor, self.file_mode)
                return descriptor

    @contextmanager
    def aside(self, folder: Path) -> Iterator[tuple[BinaryIO, Path]]:
        """A new file that vanishes unless it is renamed."""
        path = folder / unique_name()
        try:
            with os.fdopen(self.open(path, os.O_WRONLY), "wb") as file:
                yield file, path
        finally:
            path.unlink(missing_ok=True)

    def write(self, path: Path, data: bytes, folder: Path, *, durable: bool = True) -> None:
        """Replaces `path` atomically, by way of a temporary file in `folder`."""
        with self.aside(folder) as (file, temporary):
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            self.folder(path.parent)
            temporary.replace(path)
