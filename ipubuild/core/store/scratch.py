"""Where scratch folders wait between runs.

A folder is renamed into its stage's place, and never copied. So if the store is on another file system, it
waits in an *annex* beside the places, and its entry in the store has a link to that.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from ipubuild.core.store.disk import remove, survey, unique_name

_PREFIX = "ipubuild-scratch-"
_FILES, _ANNEX, _OWNER = "files", "annex", "owner"


def waiting(entry: Path) -> Path:
    return (_annex(entry) or entry) / _FILES


def put_back(folder: Path, entry: Path, places: Path) -> None:
    try:
        folder.rename(waiting(entry))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _sweep(places)
        _remove_annex(entry)
        (annex := places / f"{_PREFIX}{unique_name()}").mkdir(0o700)
        (entry / _ANNEX).symlink_to(annex)
        (annex / _OWNER).symlink_to(entry)
        folder.rename(annex / _FILES)


def size_of_entry(entry: Path) -> int:
    return sum(survey(folder).size for folder in (entry, _annex(entry)) if folder)


def remove_entry(entry: Path) -> None:
    _remove_annex(entry)
    remove(entry)


def _annex(entry: Path) -> Path | None:
    """Once /tmp has been emptied, anyone could make a folder of that name."""
    with suppress(OSError):
        annex = (entry / _ANNEX).readlink()
        if annex.lstat().st_uid == os.geteuid() and (annex / _OWNER).readlink() == entry:
            return annex
    return None


def _remove_annex(entry: Path) -> None:
    if annex := _annex(entry):
        remove(annex)
    if entry.is_dir():
        remove(entry / _ANNEX)


def _sweep(places: Path) -> None:
    """Removes the annexes of stores that have gone."""
    for annex in places.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if annex.lstat().st_uid == os.geteuid() and _annex((annex / _OWNER).readlink()) != annex:
                remove(annex)
