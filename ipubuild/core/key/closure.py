"""The code that a module can reach by importing: first-party sources, and the libraries that have the rest.

First-party means ipubuild itself, and any module that is neither Python's own nor from a distribution.
Nothing is imported to find this out.
"""

import sys
import threading
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core import observed, pycache
from ipubuild.core.errors import BuildError
from ipubuild.core.key import syntax
from ipubuild.core.key.content import SourceFile
from ipubuild.core.key.hashing import Hasher
from ipubuild.core.key.history import CODE, History
from ipubuild.core.key.labels import shown
from ipubuild.core.key.libraries import Libraries
from ipubuild.core.key.syntax import Analysis
from ipubuild.core.store.blob import digest_of

_SUFFIXES = (*EXTENSION_SUFFIXES, ".py")


@dataclass
class Closure:
    sources: dict[str, SourceFile] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # Of all the modules that it looked for, even in vain.


class Module(NamedTuple):
    source: SourceFile | None = None  # None for a namespace package, or for what is not first-party.
    analysis: Analysis = Analysis("", [], {})
    folders: tuple[Path, ...] = ()
    libraries: tuple[tuple[str, str], ...] = ()


class Code:
    """It looks at each module once, so stages see the same code until a task may have changed it."""

    def __init__(self, root: Path, hasher: Hasher, history: History) -> None:
        self.libraries = Libraries(history, hasher)
        self._root = root
        self._hasher = hasher
        self._history = history
        self._modules: dict[str, Module | None] = {}
        self._closures: dict[str, Closure] = {}
        self._lock = threading.RLock()
        self._analyser = hasher.file(Path(syntax.__file__)).blob.digest  # A remembered analysis is its work.

    def closure(self, name: str) -> Closure:
        with self._lock:
            if name not in self._closures:
                self._closures[name] = self._follow(name)
            return self._closures[name]

    def source(self, name: str) -> SourceFile:
        with self._lock:
            module = self._module(name)
        assert module and module.source
        return module.source

    def found(self, name: str, any_python: bool) -> str:
        """Stands for what a search for a module finds."""
        with self._lock:
            if not (module := self._module(name)):
                return "absent"
        libraries = [(each, self.libraries.identity(each, any_python)) for each, _ in module.libraries]
        return shown([module.source and module.source.fingerprint, libraries], limit=0)

    def _follow(self, start: str) -> Closure:
        top = self._module(start.partition(".")[0])
        if top is None or (top.folders and self._module(start) is None):
            raise BuildError(f"There is no module {start!r} in {self._root} or on Python's path.")
        closure, pending = Closure(), [start]
        while pending:
            if (name := pending.pop()) in closure.names:
                continue
            closure.names.add(name)
            parent, _, last = name.rpartition(".")
            if parent:
                pending.append(parent)
            if last == syntax.EVERY:
                folders = outer.folders if (outer := self._module(parent)) else ()
                files = [file for folder in folders for file in observed.names(folder, "*")]
                names = {file.partition(".")[0] for file in files} - {"__init__", "__pycache__"}
                pending += [f"{parent}.{each}" for each in sorted(names) if each.isidentifier()]
            elif module := self._module(name):
                closure.libraries.update(module.libraries)
                pending += module.analysis.imports
                if module.source:
                    closure.sources[name] = module.source
            elif parent and (outer := self._module(parent)):
                pending += [origin for lazy, origin in outer.analysis.lazy.items() if last in (lazy, "*")]
        return closure

    def _module(self, name: str) -> Module | None:
        if name not in self._modules:
            parent = name.rpartition(".")[0]
            folders = outer.folders if parent and (outer := self._module(parent)) else ()
            self._modules[name] = self._within(folders, name) if parent else self._top(name)
        return self._modules[name]

    def _top(self, name: str) -> Module | None:
        if name not in sys.builtin_module_names and (own := self._within((self._root,), name)) and own.source:
            return own
        if name in sys.stdlib_module_names or name == "__main__":
            return Module()
        if not (places := list(map(Path, observed.module(name, self._root) or ()))):
            return None
        owners = self.libraries.owners
        libraries = [each for place in places for each in owners.get(f"{place.parent}/{name}", ())]
        if libraries and name != "ipubuild" and not self._hides_library(places[0], name):
            return Module(libraries=tuple(self.libraries.with_requirements(libraries).items()))
        return self._within(tuple(place.parent for place in places), name)

    def _hides_library(self, place: Path, name: str) -> bool:
        """Whether what Python finds is a namesake of the library's own module, which no installer listed."""
        if sum(observed.exists(f"{place.parent}/{name}{suffix}") for suffix in ("", *_SUFFIXES)) < 2:
            return False
        file = place / "__init__.py" if observed.is_dir(place) else place
        return not self.libraries.covering(observed.real(file), is_file=True)

    def _within(self, folders: tuple[Path, ...], name: str) -> Module | None:
        """Searches as Python does: a package, then a module, and failing those a namespace package."""
        last = name.rpartition(".")[2]
        stems = [f"{folder}/{last}" for folder in folders]  # Most are absent, and a Path is slow to make.
        for stem in stems:
            if observed.is_file(f"{stem}/__init__.py"):
                return self._read(Path(stem, "__init__.py"), name)._replace(folders=(Path(stem),))
            for suffix in _SUFFIXES:
                if observed.is_file(stem + suffix):
                    return self._read(Path(stem + suffix), name.rpartition(".")[0])
        portions = tuple(map(Path, filter(observed.is_dir, stems)))
        return Module(folders=portions) if portions else None

    def _read(self, path: Path, package: str) -> Module:
        digest = self._hasher.file(path).blob.digest
        if path.suffix != ".py":
            return Module(SourceFile(path, digest, digest))
        known = self._history.get(CODE, str(path))
        if not known or known[:3] != [digest, package, self._analyser]:
            text = path.read_bytes()
            known = [digest_of(text), package, self._analyser, *analysed(text, path, package, self._analyser)]
            self._history.set(CODE, str(path), known)
        analysis = Analysis(*known[3:])
        return Module(SourceFile(path, known[0], analysis.fingerprint), analysis)


def analysed(source: bytes, path: Path, package: str, analyser: str) -> tuple[Any, ...]:
    """Parsing all of ipubuild would take a quarter of a fresh clone's build."""

    def analyse() -> tuple[Any, ...]:
        return tuple(syntax.analyse(source, path, package))

    is_ours = package.partition(".")[0] == "ipubuild"  # A project's own folders get no __pycache__.
    return pycache.kept(path, "syntax", (source, package, analyser), analyse) if is_ours else analyse()
