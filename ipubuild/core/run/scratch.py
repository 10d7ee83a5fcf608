"""Scratch folders. The store keeps each between runs, and lends it to its stage's place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ipubuild.core.errors import BuildError
from ipubuild.core.run.protocol import Killed
from ipubuild.core.store.disk import remove, size_of_folder, unique_name
from ipubuild.core.store.store import Store


@contextmanager
def lent(store: Store, name: str, files: Path, is_empty: bool) -> Iterator[None]:
    """The caller holds its lock. A run that is cut short may have left it broken, so then it is dropped."""
    store.lease.hold([name])
    top = store.disk.folder(store.disk.root / "scratch" / name)
    idle = top / "idle"  # Between runs, a link to the folder.
    kept = top / idle.readlink() if idle.is_symlink() and not is_empty else None
    before = size_of_folder(top)
    remove(idle)
    if not (kept and _moved(kept, files)):
        files.mkdir()
        files.chmod(0o755)
    for other in list(top.iterdir()):
        remove(other)

    def keep() -> None:
        if _moved(files, kept := top / unique_name()):
            idle.symlink_to(kept.name)

    try:
        yield
        keep()
    except BuildError as error:
        if not isinstance(error, Killed):
            keep()
        raise
    finally:
        remove(files)
        store.count("scratch", size=size_of_folder(top) - before)


def copy(store: Store, name: str, files: Path, is_empty: bool) -> None:
    with lent(store, name, original := files.with_name("original"), is_empty):
        shutil.copytree(original, files, symlinks=True)


def _moved(source: Path, destination: Path) -> bool:
    """Between file systems it is copied, which can fail. That costs only the tool's time."""
    with suppress(OSError, RecursionError):
        shutil.move(source, destination)
        return True
    remove(destination)
    return False
