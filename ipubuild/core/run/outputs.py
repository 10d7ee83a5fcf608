"""Stores the files, folders and links that a stage wrote. A link is never replaced by what it points to."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_inside
from ipubuild.core.places import place_of
from ipubuild.core.processes import descendants
from ipubuild.core.store.blob import Blob, Tree, inline_blob
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs

LONGEST_NAME = 1024  # In bytes. It leaves room for the path of any folder that the output is copied to.


def store_result(path: Path, blobs: Blobs) -> Tree:
    """What a function returned. It may name a file that was there before, by way of a link."""
    if not place_of(path.parent.resolve()) or path.name in ("", ".."):
        path = path.resolve()
    if unfinished := _activity().unfinished([path]):
        raise BuildError(f"It returned a Path while {unfinished}. Make it wait for that, or stop it.")
    if path.is_dir() and not path.is_symlink():
        return store_outputs(path, _names_in(path, path.name), blobs)
    return store_outputs(path.parent, [path.name], blobs)[path.name]


def store_outputs(top: Path, names: Iterable[str], blobs: Blobs) -> dict[str, Blob]:
    """These and all below them, by their paths from `top`."""
    files = {}
    pending = list(names)
    while pending:
        path = top / (name := pending.pop())
        if len(os.fsencode(name)) > LONGEST_NAME:
            raise BuildError(f"Its output {name[:60]}... has a path of more than {LONGEST_NAME} bytes.")
        with prefixed(f"Cannot read its output {name}", OSError):
            mode = path.lstat().st_mode
            if stat.S_ISREG(mode):
                path.open("rb").close()
        if stat.S_ISLNK(mode):
            files[name] = inline_blob(os.fsencode(_link_target(top, name)), "link")
        elif stat.S_ISREG(mode):
            with prefixed(CANNOT_WRITE, OSError):
                files[name] = blobs.put_file(path, "executable" if mode & stat.S_IXUSR else "bytes")
        elif not stat.S_ISDIR(mode):
            raise BuildError(f"The output {name} is neither a file nor a folder.")
        elif children := _names_in(path, name):
            pending += [f"{name}/{child}" for child in children]
        else:
            files[name] = inline_blob(b"", "folder")
    return dict(sorted(files.items()))


@cache
def _activity() -> descendants.Activity:
    """A worker stores one result, which may have thousands of paths. Its parent is its supervisor."""
    return descendants.Activity(os.getppid(), os.getpid())


def _names_in(folder: Path, name: str) -> list[str]:
    with prefixed(f"Cannot read its output {name}", OSError):
        return [child.name for child in folder.iterdir()]


def _link_target(top: Path, name: str) -> str:
    """`top` is about to go, so an absolute link into it becomes relative."""
    target, start, real = (top / name).readlink(), Path(name).parent, top.resolve()
    if (place := place_of(target)) and (ours := place_of(real)):  # The stage may know it by another path.
        if (same := ours / target.relative_to(place)).is_relative_to(real):
            target = Path(os.path.relpath(same, real / start))
    elif target.is_relative_to(real):
        target = Path(os.path.relpath(target, real / start))
    if target.is_absolute():
        is_lost = bool(place)
    else:  # It may climb from where another link has led it.
        climbed = os.path.realpath(top / start / "".join(f"{target}/".rpartition("../")[:2]))
        is_lost = not is_inside(os.path.normpath(start / target)) or not Path(climbed).is_relative_to(real)
    if is_lost:
        raise BuildError(f"Its output {name} is a link to {target}, which is outside the stage's folder.")
    return str(target)
