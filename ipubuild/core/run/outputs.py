"""Stores the files, folders and links that a stage wrote. A link is never replaced by what it points to."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_inside
from ipubuild.core.processes.programs import FOLDER
from ipubuild.core.store.blob import Blob, Tree, inline_blob
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs

LONGEST_NAME = 1024  # In bytes. It leaves room for the path of any folder that the output is copied to.


def store_result(path: Path, blobs: Blobs) -> Tree:
    """What a function returned. It may name a file that was there before, by way of a link."""
    if not path.parent.resolve().is_relative_to(blobs.lease.outside) or path.name in ("", ".."):
        path = path.resolve()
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
            files[name] = inline_blob(os.fsencode(_link_target(top, name, blobs.lease.outside)), "link")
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


def _names_in(folder: Path, name: str) -> list[str]:
    with prefixed(f"Cannot read its output {name}", OSError):
        return [child.name for child in folder.iterdir()]


def _link_target(top: Path, name: str, temporary: Path) -> str:
    """`top` is about to go, so an absolute link into it becomes relative."""
    target, start, real = (top / name).readlink(), Path(name).parent, top.resolve()
    for alias in real, Path(FOLDER):
        if target.is_relative_to(alias):
            target = Path(os.path.relpath(target, alias / start))
    if target.is_absolute():
        is_lost = target.is_relative_to(temporary)
    else:  # It may climb from where another link has led it.
        climbed = os.path.realpath(top / start / "".join(f"{target}/".rpartition("../")[:2]))
        is_lost = not is_inside(os.path.normpath(start / target)) or not Path(climbed).is_relative_to(real)
    if is_lost:
        raise BuildError(f"Its output {name} is a link to {target}, which is outside the stage's folder.")
    return str(target)
