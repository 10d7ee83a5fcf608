"""Holds a worker's imports to its key: it runs the sources that were hashed, and notes what else it seeks."""

import marshal
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any, cast

from blake3 import blake3

SITES = {"site-packages", "dist-packages"}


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
    """Python's first finder. It outlives a purge of ipubuild's modules, so it uses none of them."""

    def __init__(self, root: str, sources: dict[str, tuple[str, str]], owners: dict[str, list[str]]) -> None:
        self.sources = sources  # Module name to path and digest.
        self.installed = Installed(Path(root), owners)
        self.edited: set[str] = set()
        self._before: set[str] = set()
        self._sought: set[str] = set()
        self._absent = _Absent()
        self._distributions: set[str] = set()
        for name in [name for name in sys.modules if name.partition(".")[0] == "ipubuild" or name in sources]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        sys.path.insert(0, root)

    def start(self) -> None:
        """From here on, imports are the stage's own."""
        self._before = set(sys.modules)
        self._sought.clear()
        self._distributions.clear()
        sys.meta_path.append(self._absent)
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
        is_in_library = path is not None and all(Path(folder) in self.installed for folder in path)
        if not is_in_library and name not in sys.stdlib_module_names:
            self._sought.add(name)
        return None

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        """importlib.metadata calls this. Libraries ask for dozens of versions, mostly just to report them."""
        name = getattr(context, "name", None)
        if not name or self._is_asked_by_stage():
            self._distributions.add(name or "*")
        return ()

    def faults(self) -> list[str]:
        faults = [f"{path} was edited during the build. Build again." for path in sorted(self.edited)]
        for name, file in self._imported().items():
            if name.startswith("ipubuild.") or not (file in self.installed or SITES.intersection(file.parts)):
                faults.append(f"It imported {name}, which no import statement in its code names.")
        return faults

    def observations(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {f"distribution {name}": None for name in self._distributions}
        for name in self._sought - sys.modules.keys():
            found[f"import {name}"] = "absent" if name in self._absent.names else None
        for file in self._imported().values():
            if owners := self.installed.libraries(file):
                found |= dict.fromkeys(f"library {name}" for name in owners)
            elif SITES.intersection(file.parts):
                found[f"module {file}"] = None
        return found

    def _imported(self) -> dict[str, Path]:
        names = sorted(sys.modules.keys() - self._before - self.sources.keys())
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
        return {name: Path(file) for name, file in files.items() if file}

    def _is_asked_by_stage(self) -> bool:
        stack = traceback.walk_stack(sys._getframe(2))  # noqa: SLF001
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
        return next((name for name in callers if not name.startswith("importlib")), "") in self.sources


class _Absent:
    """Python's last finder, which is asked only for what no other has."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        self.names.add(name)


class _Loader(SourceFileLoader):
    """Goes by the source: Python would trust a .pyc after an edit that kept the size and the second."""

    def __init__(self, name: str, path: str, imports: Imports) -> None:
        super().__init__(name, path)
        self.imports = imports

    def get_code(self, fullname: str) -> CodeType:
        with open(self.path, "rb") as file:  # noqa: PTH123  The guard knows this read by its caller.
            source = file.read()
        if blake3(source).hexdigest() != self.imports.sources[fullname][1]:
            self.imports.edited.add(self.path)
        # A new __pycache__ in a project's folder could change a stage's inputs, so only ipubuild's get one.
        return self._cached(source) if fullname.partition(".")[0] == "ipubuild" else self._compiled(source)

    def _compiled(self, source: bytes) -> CodeType:
        return compile(source, self.path, "exec", dont_inherit=True, optimize=0)

    def _cached(self, source: bytes) -> CodeType:
        """Its file of bytecode starts with a digest of the source and of the rest."""

        def digest(bytecode: bytes) -> bytes:
            return blake3(MAGIC_NUMBER + marshal.dumps((self.path, source, bytecode), 2)).digest()

        path = Path(self.path)
        cache = str(path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.stage.pyc")
        with suppress(OSError):
            data = self.get_data(cache)
            if data[: blake3.digest_size] == digest(bytecode := data[blake3.digest_size :]):
                return cast(CodeType, marshal.loads(bytecode))
        code = self._compiled(source)
        if not sys.dont_write_bytecode and not sys.pycache_prefix:
            self.set_data(cache, digest(bytecode := marshal.dumps(code)) + bytecode)
        return code
