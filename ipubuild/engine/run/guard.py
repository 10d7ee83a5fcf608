"""Holds a worker to its key: it runs the sources that were hashed, and opens only what was declared.

What else it learns of the project or the libraries is noted, and joins the key: see `key/observations.py`.
This catches mistakes. It is no sandbox, and does not see what compiled code or a subprocess does.
"""

import functools
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from blake3 import blake3

from ipubuild.engine.key import paths

INSTALLED = {"site-packages", "dist-packages"}
PROBES = ("stat", "lstat", "access", "readlink")  # These raise no audit event.


class Guard:
    """It outlives a purge of ipubuild's modules, so it uses none whose classes would matter."""

    def __init__(self, root: str, sources: dict[str, tuple[str, str]], owners: dict[str, list[str]]) -> None:
        self.sources = sources  # Module name to path and digest.
        self.edited: set[str] = set()
        self._root = Path(root)
        self._owners = owners  # Libraries, by the path of what they installed, up to its first dot or dash.
        self._pythons = {Path(sysconfig.get_path("stdlib"))}
        self._pythons |= {Path(sys.prefix)} if self._root in Path(sys.prefix).parents else set()
        self._watched: Sequence[Path] = ()
        self._allowed: set[Path] = set()
        self._above: set[Path] = set()
        self._before: set[str] = set()
        self._met: set[tuple[str, str]] = set()
        self._opened: set[Path] = set()
        self._seen: dict[tuple[str, Path], str] = {}
        self._inside = threading.local()
        for name in [name for name in sys.modules if name.partition(".")[0] == "ipubuild" or name in sources]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        sys.path.insert(0, root)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources or not (file := self.sources[name][0]).endswith(".py"):
            return None
        return spec_from_file_location(name, file, loader=_Loader(name, file, self))

    def start(self) -> None:
        """From here on, imports and reads are the stage's own."""
        self._before = set(sys.modules)
        sys.addaudithook(self._audit)
        for name in PROBES:
            setattr(os, name, self._noting(getattr(os, name)))

    def watch(self, folders: Sequence[Path], allowed: Sequence[Path]) -> None:
        """Watches the project and `folders`, apart from the `allowed` files and folders in them."""
        self._watched = ()
        known = {*allowed, *(Path(path) for path, _ in self.sources.values())}
        self._allowed = set(_forms(known))
        self._above = {parent for path in self._allowed for parent in path.parents}
        self._met = set()
        self._watched = list(_forms({self._root, *folders}))

    def has_looked(self) -> bool:
        return bool(self._opened or self._seen)

    def faults(self) -> list[str]:
        faults = [f"{path} was edited during the build. Build again." for path in sorted(self.edited)]
        for name, file in self._imported().items():
            if name.startswith("ipubuild.") or not self._is_installed(file):
                faults.append(f"It imported {name}, which no import statement in its code names.")
        return faults + [f"It opened {path}, which is not among its inputs." for path in sorted(self._opened)]

    def observations(self) -> dict[str, str | None]:
        """What it saw that may not be in its key, by ingredient. The build works out those that are None."""
        self._watched = ()
        found: dict[str, str | None] = {}
        for (kind, path), state in self._seen.items():
            name = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            found[f"{kind} {name}"] = state if paths.STATES[kind](path) == state else "changing"
        for file in self._imported().values():
            if owners := self._libraries(file):
                found |= dict.fromkeys(f"library {name}" for name in owners)
            elif INSTALLED.intersection(file.parts):
                found[f"module {file}"] = None
        return found

    def _imported(self) -> dict[str, Path]:
        names = sorted(sys.modules.keys() - self._before - self.sources.keys())
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
        return {name: Path(file) for name, file in files.items() if file}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._meet("create" if arguments[2] & os.O_CREAT else "open", arguments[0])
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
        if _is_path_search(name):
            return
        self._inside.is_noting = True  # Its own probes are not the stage's.
        try:
            if (kind, path := os.path.abspath(os.fsdecode(name))) not in self._met and "\0" not in path:  # noqa: PTH100
                self._met.add((kind, path))
                self._note(kind, Path(path))
        finally:
            del self._inside.is_noting

    def _note(self, kind: str, path: Path) -> None:
        if self._is_installed(path):
            return
        if not any(map(path.is_relative_to, self._watched)):
            path = Path(os.path.realpath(path))
        if not any(map(path.is_relative_to, self._watched)) or self._allowed & {path, *path.parents}:
            return
        if kind in ("open", "create"):
            if kind == "create" or os.path.isfile(path):  # noqa: PTH113
                self._opened.update([] if any(map(_is_pythons, path.parts[:-1])) else [path])
                return
            kind = "listing" if os.path.isdir(path) else "probe"  # noqa: PTH112
        if kind == "listing" or path not in self._above:
            self._seen.setdefault((kind, path), paths.STATES[kind](path))

    def _libraries(self, path: Path) -> list[str]:
        """Those that installed a file."""
        text = str(path)
        tops = (text[: match.end()] for match in re.finditer(r"/\w+", text))
        return next(filter(None, map(self._owners.get, tops)), [])

    def _is_installed(self, path: Path) -> bool:
        if INSTALLED.intersection(path.parts) or self._libraries(path):
            return True
        return any(map(path.is_relative_to, self._pythons))


def _forms(known: set[Path]) -> set[Path]:
    return {Path(form(path)) for path in known for form in (os.path.normpath, os.path.realpath)}


def _is_path_search(name: Any) -> bool:
    """Whether Python is looking for modules or distributions. The key has what it finds."""
    frame = sys._getframe(3)  # noqa: SLF001
    caller = str(frame.f_globals.get("__name__")).removeprefix("_frozen_")
    if caller == "zipfile":  # importlib.metadata tries each entry of sys.path as one.
        return name in sys.path
    return caller.startswith("importlib") and frame.f_code.co_name in ("_fill_cache", "children", "mtime")


def _is_pythons(folder: str) -> bool:
    return folder == "__pycache__" or folder.endswith((".egg-info", ".dist-info"))


class _Loader(SourceFileLoader):
    """Compiles from source: Python would trust a .pyc after an edit that kept the size and the second."""

    def __init__(self, name: str, path: str, guard: Guard) -> None:
        super().__init__(name, path)
        self.guard = guard

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        if blake3(source).hexdigest() != self.guard.sources[fullname][1]:
            self.guard.edited.add(self.path)
        return compile(source, self.path, "exec", dont_inherit=True, optimize=0)
