"""Inputs of a stage that come from outside the build. Relative paths start at the project's root."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class File:
    """One file, keyed on its content and its base name."""

    path: Path | str


@dataclass(frozen=True)
class Files:
    """The files under `folder` that match, by relative name. A folder that matches brings all it holds.

    Each pattern must match something, unless it is among `optional`. What `exclude` matches is left out.
    """

    folder: Path | str
    patterns: Sequence[str] = ("*",)
    optional: Sequence[str] = ()
    exclude: Sequence[str] = ()


@dataclass(frozen=True)
class Sections:
    """Internal. Files that are keyed on the digests of their sections, which a stage then need not work out.

    `starts` gives a label for each offset at which a file is cut. A digest is of the label and then the
    bytes. They arrive as `{file: {"START STOP LABEL": digest}}`, and the stage may also read the files.
    A section whose label is None has an empty digest: it is not read, and the stage must not read it.
    """

    files: Files
    starts: Callable[[Path], Mapping[int, str | None]]
    name: str = ""  # Digests are remembered under it, so two ways to cut one file need two names.


@dataclass(frozen=True)
class Tool:
    """A program on PATH, or the path of a file or folder, keyed on content alone. It arrives as a Path."""

    name: Path | str


@dataclass(frozen=True)
class Unkeyed:
    """A value that cannot change the result, such as where to find something. Paths in it may be read."""

    value: Any


@dataclass(frozen=True)
class Built:
    """What another target delivers, by file name."""

    target: str


@dataclass(frozen=True)
class Merged:
    """Several folders of files as one."""

    folders: Sequence[Any]


@dataclass(frozen=True)
class Function:
    """A "module:function", keyed like a stage's own code. It arrives as the callable."""

    name: str


@dataclass(frozen=True, eq=False)
class Lazy:
    """An input that is worked out only when its stage is keyed. It cannot mention a stage."""

    make: Callable[[], Any]
    # What it may read or give, so that it waits for the tasks that write it.
    reads: Sequence[File | Files] = ()
    is_recheck: bool = False  # It gives `{}`, and need only be asked once a task may have changed files.
