"""Finds the files that a pattern names. It follows links, but not round a loop, and skips nothing unread."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

_WILD = re.compile(r"[*?[]")


class Found(NamedTuple):
    name: str  # From where the search began.
    path: Path
    real: Path | None  # For a folder, its path without links.
    above: tuple[Path, ...] = ()  # The real paths of the folders that the search came through.


def matches(top: Path, pattern: str, generated: Collection[Path]) -> list[Found]:
    """Wildcards pass over hidden names, and over what builds write unless the pattern starts there."""
    if literal := _at(top / pattern, os.path.normpath(pattern)):
        return [literal]
    parts = Path(pattern).parts
    start = next((at for at, part in enumerate(parts) if _WILD.search(part)), len(parts))
    first = _at(top.joinpath(*parts[:start]), os.path.normpath(Path(*parts[:start])))
    found = [first] if first else []
    for part in parts[start:]:
        folders = [each for each in found if each.real]
        if part == "**":
            for folder in folders:
                folders += _children(folder, generated, "*", only_folders=True)
            found = folders
        elif _WILD.search(part):
            found = [child for folder in folders for child in _children(folder, generated, part)]
        else:
            found = [child for folder in folders if (child := _child(folder, part, generated))]
    if parts[-1:] == ("**",) and found[:1] == [first] and first and first.name == ".":
        found = _children(first, generated, "*")
    return [each for each in found if each.real or not pattern.endswith("/")]


def within(found: Found, generated: Collection[Path]) -> Iterator[Found]:
    """A file itself, or a folder and all that it holds."""
    pending = [found]
    while pending:
        yield (each := pending.pop())
        if each.real:
            pending += reversed(_children(each, generated))


def files(top: Path, pattern: str, generated: Collection[Path]) -> list[str]:
    """The names of the files that match, and of those in the folders that do."""
    found = (inner for each in matches(top, pattern, generated) for inner in within(each, generated))
    return [each.name for each in found if not each.real]


def _at(path: Path, name: str) -> Found | None:
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_folder = stat.S_ISDIR(mode) or (stat.S_ISLNK(mode) and path.is_dir())
    return Found(name, path, path.resolve() if is_folder else None)


def _children(
    folder: Found, generated: Collection[Path], wildcard: str | None = None, only_folders: bool = False
) -> list[Found]:
    with os.scandir(folder.path) as entries:
        names = sorted(each.name for each in entries if not only_folders or _is_folder(each))
    if "__pycache__" in names:  # It comes and goes with use, and stands only for the sources beside it.
        names.remove("__pycache__")
    if wildcard:
        names = [
            name for name in names if fnmatchcase(name, wildcard) and (name[0] != "." or wildcard[0] == ".")
        ]
    return [child for name in names if (child := _child(folder, name, generated))]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _child(folder: Found, name: str, generated: Collection[Path]) -> Found | None:
    assert folder.real
    child = _at(folder.path / name, os.path.normpath(f"{folder.name}/{name}"))
    above = (*folder.above, folder.real)
    if child and child.real and name != "..":
        if child.real in generated or any(each.is_relative_to(child.real) for each in above):
            return None
        return child._replace(above=above)
    return child
