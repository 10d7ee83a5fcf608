"""What a stage can learn of a path that is none of its inputs, as text for a manifest."""

import stat
from collections.abc import Callable
from pathlib import Path

from ipubuild.core.files import read_file
from ipubuild.core.key.labels import shown
from ipubuild.core.store.blob import digest_of

_BOOKKEEPING = ("last-run.json", ".doit.db")  # Every build writes these, so they would never let a key stand.


def probe(path: Path) -> str:
    link = ""
    try:
        link = f"link to {path.readlink()}, " if path.is_symlink() else ""
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return f"{link}absent"
    except (OSError, ValueError):
        return "unreadable"
    if not stat.S_ISREG(status.st_mode):
        return link + ("folder" if stat.S_ISDIR(status.st_mode) else "special")
    return f"{link}{'program' if status.st_mode & stat.S_IXUSR else 'file'} of {status.st_size} bytes"


def listing(path: Path) -> str:
    try:
        children = [child for child in sorted(path.iterdir()) if not child.name.startswith(_BOOKKEEPING)]
    except (OSError, ValueError):
        return probe(path)
    return shown({child.name: probe(child) for child in children}, limit=0)


def content(path: Path) -> str:
    try:
        return f"#{digest_of(read_file(path))}"
    except (OSError, ValueError):
        return probe(path)


STATES: dict[str, Callable[[Path], str]] = {"probe": probe, "listing": listing, "content": content}
