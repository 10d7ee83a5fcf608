"""Holds a worker's imports to its key: it runs the sources that were hashed, and tells what else it seeks."""

import re
import sys
import sysconfig
from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from blake3 import blake3

from ipubuild.core import pycache
from ipubuild.core.trace.messages import NO_MODULE, tell, untraced

KEPT = ("ipubuild.core.processes.", "ipubuild.core.trace.")  # A supervisor sends and receives their classes.
SITES = {"site-packages", "dist-packages"}

_preloaded: dict[str, tuple[str, str]] = {}  # Module name to path and digest.


class Installed:
    """The files of Python and of its libraries."""

    def __init__(self, root: Path, owners: dict[str, list[str]]) -> None:
        self._owners = owners  # Libraries, by the path of what they installed, up to its first dot or dash.
        folders = [Path(sysconfig.get_path("stdlib"))]
        folders += [path for path in map(Path, sys.path) if SITES.intersection(path.parts)]
        folders += [Path(sys.prefix)] if root in Path(sys.prefix).parents else []
        self._folders = tuple(f"{form}/" for path in folders for form in (path, path.resolve()))

    def __contains__(self, path: Path) -> bool:
        return f"{path}/".startswith(self._folders) or bool(self.libraries(path))

    def libraries(self, path: Path) -> list[str]:
        """Those that installed a file."""
        text = str(path)
        tops = (text[: match.end()] for match in re.finditer(r"/\w+", text))
        return next(filter(None, map(self._owners.get, tops)), [])


class Imports:
    """Python's first finder. It outlives a purge of ipubuild's modules, so it uses none of their classes."""

    def __init__(
        self, root: str, sources: dict[str, tuple[str, str]], owners: dict[str, list[str]], is_traced: bool
    ) -> None:
        self.sources = sources  # Module name to path and digest.
        self.installed = Installed(Path(root), owners)
        self.edited: set[str] = set()
        self._before: set[str] = set()
        self._is_traced, self._is_telling = is_traced, False
        loaded = [name for name in sources if name in sys.modules and not name.startswith(KEPT)]
        if not _preloaded or any(_preloaded.get(name) != sources[name] for name in loaded):
            _purge(sources)
        sys.meta_path.insert(0, self)
        sys.path.insert(0, root)

    def start(self) -> None:
        """From here on, imports are the stage's own."""
        self._before = set(sys.modules)
        if self._is_traced:
            self._is_telling = True
            sys.meta_path.append(_Absent(self))
            _hide_searches(self)
        from_bytecode = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """Bytecode would hide that a file of the project was read, and may be stale."""
            if Path(loader.path) in self.installed:
                return from_bytecode(loader, name)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self.sources and (file := self.sources[name][0]).endswith(".py"):
            return spec_from_file_location(name, file, loader=_Loader(name, file, self))
        if self.is_a_fact(name, path):
            tell(f"import {name}")
        return None

    def is_a_fact(self, name: str, path: Sequence[str] | None) -> bool:
        """Says whether a search could end otherwise although Python and the key's libraries are the same."""
        is_in_library = path is not None and all(Path(folder) in self.installed for folder in path)
        return self._is_telling and not is_in_library and name not in sys.stdlib_module_names

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        """importlib.metadata calls this."""
        if self._is_telling:
            tell(f"distribution {getattr(context, 'name', None) or '*'}")
        return ()

    def faults(self) -> list[str]:
        faults = [f"{path} was edited during the build. Build again." for path in sorted(self.edited)]
        for name, file in self._imported().items():
            if name.startswith("ipubuild.") or not (file in self.installed or SITES.intersection(file.parts)):
                faults.append(f"It imported {name}, which no import statement in its code names.")
        return faults

    def _imported(self) -> dict[str, Path]:
        names = sorted(sys.modules.keys() - self._before - self.sources.keys())
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
        return {name: Path(file) for name, file in files.items() if file}


def preload(*names: str) -> None:
    """Imports modules of ipubuild's in a server. A template keeps them, unless its key has other sources."""
    if not _preloaded:
        _purge(())
    sys.meta_path.insert(0, finder := _Preloading())
    for name in names:
        import_module(name)
    sys.meta_path.remove(finder)


def _purge(others: Container[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "ipubuild" or name in others]:
        if not name.startswith(KEPT):
            del sys.modules[name]


class _Preloading:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "ipubuild":
            return None
        if (spec := PathFinder.find_spec(name, path)) and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _NotingLoader(name, spec.loader.path)
        return spec


class _NotingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = Path(self.path).read_bytes()
        _preloaded[fullname] = self.path, blake3(source).hexdigest()
        return kept_code(self.path, source)


class _Absent:
    """Python's last finder, which is asked only for what no other has."""

    def __init__(self, imports: Imports) -> None:
        self._imports = imports

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        if self._imports.is_a_fact(name, path):
            tell(NO_MODULE + name)


def _hide_searches(imports: Imports) -> None:
    """A search lists each folder of Python's path. What it finds is a fact, and the other names are not.

    A folder that the stage has added to the path is traced, since the build does not search there.
    """
    known = {*sys.path, *(str(Path(path).parent) for path, _ in imports.sources.values())}
    find_spec, find_distributions = PathFinder.find_spec, PathFinder.find_distributions

    def hidden(folders: Iterable[str]) -> AbstractContextManager[None]:
        is_known = all(folder in known or Path(folder) in imports.installed for folder in folders)
        return untraced() if is_known else nullcontext()

    def spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        with hidden(sys.path if path is None else path):
            return find_spec(name, path, target)

    def distributions(*context: Any, **options: Any) -> Any:
        with hidden(map(str, context[0].path if context else sys.path)):
            return iter(list(find_distributions(*context, **options)))

    PathFinder.find_spec, PathFinder.find_distributions = spec, distributions  # type: ignore[assignment, method-assign]


class _Loader(SourceFileLoader):
    """Goes by the source: Python would trust a .pyc after an edit that kept the size and the second."""

    def __init__(self, name: str, path: str, imports: Imports) -> None:
        super().__init__(name, path)
        self.imports = imports

    def get_code(self, fullname: str) -> CodeType:
        with untraced():  # The key has the code, and a read would add the comments.
            if (
                blake3(source := Path(self.path).read_bytes()).hexdigest()
                != self.imports.sources[fullname][1]
            ):
                self.imports.edited.add(self.path)
            if fullname.partition(".")[0] == "ipubuild":  # A project's own folders get no __pycache__.
                return kept_code(self.path, source)
        return _compiled(self.path, source)


def kept_code(path: str, source: bytes) -> CodeType:
    return pycache.kept(Path(path), "stage", (path, source), lambda: _compiled(path, source))


def _compiled(path: str, source: bytes) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True, optimize=0)
