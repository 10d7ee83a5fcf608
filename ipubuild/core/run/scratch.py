"""Scratch folders. The store keeps each between runs, and lends it to a folder outside the project."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from ipubuild.core.errors import BuildError
from ipubuild.core.run.protocol import Killed
from ipubuild.core.store.disk import remove, size_of_folder, unique_name
from ipubuild.core.store.store import Store


@contextmanager
def lent(store: Store, name: str, is_empty: bool) -> Iterator[Path]:
    """The caller holds its lock. A run that is cut short may have left it broken, so then it is dropped."""
    store.lease.hold([name])
    top = store.disk.folder(store.disk.root / "scratch" / name)
    idle = top / "idle"  # Between runs, a link to the folder.
    kept = top / idle.readlink() if idle.is_symlink() and not is_empty else None
    before, files = size_of_folder(top), store.lease.outside / unique_name()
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
        yield files
        keep()
    except BuildError as error:
        if not isinstance(error, Killed):
            keep()
        raise
    finally:
        remove(files)
        store.count("scratch", size=size_of_folder(top) - before)


@contextmanager
def copied(loan: AbstractContextManager[Path], folder: Path) -> Iterator[Path]:
    with loan as original:
        shutil.copytree(original, folder / "scratch", symlinks=True)
    yield folder / "scratch"


def _moved(source: Path, destination: Path) -> bool:
    """Between file systems it is copied, which can fail. That costs only the tool's time."""
    with suppress(OSError, RecursionError):
        shutil.move(source, destination)
        return True
    remove(destination)
    return False
