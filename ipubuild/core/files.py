"""Users' paths and files, atomic writes outside the store, and exclusive locks. Internal."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.errors import BuildError

POLL_EVERY = 0.01  # Seconds.
MAX_DEPTH = 100  # Of the lists and tables in a user's file. The code that reads them recurses.
TOO_DEEP = f"is nested too deeply; the limit is {MAX_DEPTH} levels"


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it starts from."""
    return not name.startswith("/") and ".." not in name.split("/") and "\0" not in name


def is_environment(folder: Path) -> bool:
    """Whether it is a virtual or a conda environment."""
    return any(observed.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def environment_of(path: Path, root: Path) -> Path | None:
    """Returns the environment inside `root` that a path is, or lies in."""
    return next(
        (each for each in (path, *path.parents) if root in each.parents and is_environment(each)), None
    )


def expand_home(name: str, where: str) -> Path:
    """Expands a leading `~` or `~user`. `where` is the setting that gave the path."""
    if "\0" in name:
        raise BuildError(f"{where}: a path cannot hold a null character.")
    if name.startswith("~"):
        observed.home(name.partition("/")[0][1:])
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise BuildError(f"{where}: no home folder is known for {Path(name).parts[0]}.") from None


def read_file(path: Path, *, may_be_pipe: bool = False) -> bytes:
    """Raises OSError for anything but a regular file, since a FIFO or a device might never end.

    `may_be_pipe` admits a shell's `<(...)`. A pipe that has no writer then reads as empty.
    """
    mode = observed.stat(path).st_mode
    if not (stat.S_ISREG(mode) or (may_be_pipe and stat.S_ISFIFO(mode))):
        raise OSError(
            errno.EINVAL, "Is a directory" if stat.S_ISDIR(mode) else "Not a regular file", str(path)
        )
    if stat.S_ISFIFO(mode):
        observed.give_up()
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        os.set_blocking(file.fileno(), True)
        return file.read()


def check_depth(document: object, shown: str) -> None:
    """Refuses parsed JSON or TOML that is nested more than MAX_DEPTH deep."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        groups = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if not groups:
            return
        level = [item for group in groups for item in group]
    raise BuildError(f"{shown} {TOO_DEEP}")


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
