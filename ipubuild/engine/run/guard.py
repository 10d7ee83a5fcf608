"""Holds a worker to its key: it runs the sources that were hashed, and reads only what was declared.

This catches mistakes. It is no sandbox, and does not see what compiled code or a subprocess opens.
"""

import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from blake3 import blake3

INSTALLED = {"site-packages", "dist-packages"}


class Guard:
    """It outlives a purge of ipubuild's modules, so it imports none of them."""

    def __init__(self, root: str, sources: dict[str, tuple[str, str]]) -> None:
        self.root = Path(root)
        self.sources = sources  # Module name to path and digest.
        self.edited: set[str] = set()
        self.opened: set[str] = set()
        self._before: set[str] = set()
        for name in [name for name in sys.modules if name.partition(".")[0] == "ipubuild" or name in sources]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        sys.path.insert(0, root)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources or not (file := self.sources[name][0]).endswith(".py"):
            return None
        return spec_from_file_location(name, file, loader=_Loader(name, file, self))

    def watch(self) -> None:
        """From here on, imports and reads are the stage's own."""
        self._before = set(sys.modules)
        sys.addaudithook(self._audit)

    def faults(self, allowed: Sequence[Path], watched: Sequence[Path]) -> list[str]:
        """`allowed` files and folders may be read, although they lie in the project or in `watched`."""
        opened = sorted(self.opened)
        stdlib = Path(sysconfig.get_path("stdlib"))
        faults = [f"{path} was edited during the build. Build again." for path in sorted(self.edited)]
        for name in sorted(sys.modules.keys() - self._before - self.sources.keys()):
            origin = vars(sys.modules[name]).get("__file__") if hasattr(sys.modules[name], "__dict__") else ""
            if origin and (name.startswith("ipubuild.") or not _is_installed(Path(origin), stdlib)):
                faults.append(f"It imported {name}, which no import statement in its code names.")
        known = {*allowed, *(Path(path) for path, _ in self.sources.values())}
        known = {form for path in known for form in (Path(os.path.normpath(path)), path.resolve())}
        for path in map(Path, opened):
            top = next((top for top in (*watched, self.root) if path.is_relative_to(top)), None)
            if top is None or path.is_dir() or _is_installed(path, stdlib) or known & {path, *path.parents}:
                continue
            if not any(_is_incidental(part) for part in path.relative_to(top).parts[:-1]):
                faults.append(f"It opened {path}, which is not among its inputs.")
        return faults

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            # importlib.metadata tries each entry of sys.path as a zip file, even one that names no file.
            if name not in sys.path or os.path.lexists(name):
                self.opened.add(os.path.abspath(name))  # noqa: PTH100


def _is_installed(path: Path, stdlib: Path) -> bool:
    return bool(INSTALLED.intersection(path.parts)) or path.is_relative_to(stdlib)


def _is_incidental(folder: str) -> bool:
    return folder.startswith(".") or folder == "__pycache__" or folder.endswith(".egg-info")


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
