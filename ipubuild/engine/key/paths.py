"""What a stage can learn of a path without opening it, as text for a manifest."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from ipubuild.store.blob import digest_of


def probe(path: Path) -> str:
    try:
        link = f"link to {path.readlink()}, " if path.is_symlink() else ""
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return "dangling link" if os.path.lexists(path) else "absent"
    except (OSError, ValueError):
        return "unreadable"
    if not stat.S_ISREG(status.st_mode):
        return link + ("folder" if stat.S_ISDIR(status.st_mode) else "special")
    return f"{link}{'program' if status.st_mode & stat.S_IXUSR else 'file'} of {status.st_size} bytes"


def listing(path: Path) -> str:
    try:
        entries = {child.name: probe(child) for child in sorted(path.iterdir())}
    except (OSError, ValueError):
        return probe(path)
    return f"#{digest_of(ascii(entries).encode())}"


STATES: dict[str, Callable[[Path], str]] = {"probe": probe, "listing": listing}
