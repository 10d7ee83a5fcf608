"""Holds a worker to its key: it opens only what was declared.

What else it learns of the project or the libraries is noted, and joins the key: see `key/observations.py`.
This catches mistakes. It is no sandbox, and does not see what compiled code or a subprocess does.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ipubuild.core.key import paths
from ipubuild.core.run.imports import Imports

PROBES = ("stat", "lstat", "access", "readlink")  # These raise no audit event.
OTHER_READS = ("os.link", "os.rename", "ctypes.dlopen", "sqlite3.connect")  # Each reaches a file's content.


class Guard:
    """It outlives a purge of ipubuild's modules, so it uses none whose classes would matter."""

    def __init__(self, root: str, sources: dict[str, tuple[str, str]], owners: dict[str, list[str]]) -> None:
        self._root = Path(root)
        self._imports = Imports(root, sources, owners)
        self._sources = _forms(path for path, _ in sources.values())
        self._watched: Sequence[Path] = ()
        self._allowed: set[Path] = set()
        self._above: set[Path] = set()
        self._met: set[tuple[str, str]] = set()
        self._opened: set[Path] = set()
        self._seen: dict[tuple[str, Path], str] = {}
        self._inside = threading.local()

    def start(self) -> None:
        """From here on, imports and reads are the stage's own."""
        self._imports.start()
        sys.addaudithook(self._audit)
        for name in PROBES:
            setattr(os, name, self._noting(getattr(os, name)))

    def watch(self, folders: Sequence[Path], allowed: Sequence[Path]) -> None:
        """Watches the project and `folders`, apart from the `allowed` files and folders in them."""
        self._watched = ()
        self._allowed = _forms(allowed)
        self._above = {parent for path in self._allowed | self._sources for parent in path.parents}
        self._met = set()
        self._watched = list(_forms({self._root, *folders}))

    def has_looked(self) -> bool:
        return bool(self._opened or self._seen)

    def faults(self) -> list[str]:
        opened = [f"It opened {path}, which is not among its inputs." for path in sorted(self._opened)]
        return self._imports.faults() or opened

    def observations(self) -> dict[str, str | None]:
        """What it saw that may not be in its key, by ingredient. The build works out those that are None."""
        self._watched = ()
        found = self._imports.observations()
        for (kind, path), state in self._seen.items():
            name = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            found[f"{kind} {name}"] = state if paths.STATES[kind](path) == state else "changing"
        return found

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._meet("create" if arguments[2] & os.O_CREAT else "open", arguments[0])
        elif event in OTHER_READS:
            self._meet("open", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self._meet("listing", arguments[0] or ".")

    def _noting(self, probe: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(probe, assigned=("__name__", "__qualname__", "__doc__"))
        def noted(path: Any, *arguments: Any, **options: Any) -> Any:
            self._meet("probe", path)
            return probe(path, *arguments, **options)

        noted.__module__ = os.__name__
        for able in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            able.update([noted] if probe in able else [])
        return noted

    def _meet(self, kind: str, name: Any) -> None:
        if not self._watched or not isinstance(name, str | bytes | os.PathLike) or vars(self._inside):
            return
        if _is_import(name) or "\0" in os.fsdecode(name):
            return
        self._inside.is_noting = True  # Its own probes are not the stage's.
        try:
            if (kind, path := _absolute(os.fsdecode(name))) not in self._met:
                self._met.add((kind, path))
                self._note(kind, Path(path))
        finally:
            del self._inside.is_noting

    def _note(self, kind: str, path: Path) -> None:
        if "__pycache__" in path.parts:  # What is loaded from there was checked against its source.
            return
        installed = self._imports.installed
        is_metadata = kind == "open" and path.parent.suffix in (".egg-info", ".dist-info")
        if path in installed:
            if is_metadata and not installed.libraries(path):
                self._see("content", path)
            return
        if not any(map(path.is_relative_to, self._watched)):
            path = Path(os.path.realpath(path))
        if not any(map(path.is_relative_to, self._watched)) or self._allowed & {path, *path.parents}:
            return
        if is_metadata or path in self._sources:
            if kind == "open":  # The key has a source's code, but not its comments.
                self._see("content", path)
        elif kind == "create" or (kind == "open" and os.path.isfile(path)):  # noqa: PTH113
            self._opened.add(path)
        elif kind == "listing" or (kind == "open" and os.path.isdir(path)):  # noqa: PTH112
            self._see("listing", path)
        elif path not in self._above:
            self._see("probe", path)

    def _see(self, kind: str, path: Path) -> None:
        self._seen.setdefault((kind, path), paths.STATES[kind](path))


def _absolute(name: str) -> str:
    """Links stay as they are, except before a `..`, which climbs from where they lead."""
    before, climbs, after = f"/{name}/".rpartition("/../")
    if climbs:
        name = f"{os.path.realpath(f'{before}/..'[1:])}/{after}"
    return os.path.abspath(name)  # noqa: PTH100


def _forms(known: Iterable[Path | str]) -> set[Path]:
    return {Path(form(str(path))) for path in known for form in (_absolute, os.path.realpath)}


def _is_import(name: Any) -> bool:
    """Whether Python is looking for modules or distributions, or loading a source. The key has those."""
    frame = sys._getframe(3)  # noqa: SLF001
    caller = str(frame.f_globals.get("__name__")).removeprefix("_frozen_")
    if caller == "zipfile":  # importlib.metadata tries each entry of sys.path as one.
        return name in sys.path
    if caller.startswith("importlib"):
        return frame.f_code.co_name in ("_fill_cache", "children", "mtime")
    return caller == Imports.__module__
