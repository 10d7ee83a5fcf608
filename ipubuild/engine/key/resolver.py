"""Works out what an input holds, and the ingredients of a key that stand for it."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipubuild.engine.content import Given, LocalFile, Resolved, SourceFile, files_of, select
from ipubuild.engine.declare.inputs import Built, File, Files, Function, Lazy, Merged, Tool, Unkeyed
from ipubuild.engine.declare.stage import Family, Node, Output, Stage
from ipubuild.engine.declare.target import Project
from ipubuild.engine.history import History
from ipubuild.engine.key.closure import Code
from ipubuild.engine.key.hashing import Hasher
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Digest, Key, Tree, digest_of
from ipubuild.store.records import canonical
from ipubuild.store.remote.settings import SECRETS

SHORT = 80
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# A function's result also depends on how it is encoded.
CODEC_MODULES = ("ipubuild.codec", "ipubuild.engine.run.values")
CODEC_LIBRARIES = ("attrs", "cattrs")

Results = Callable[[Node], Tree]


@dataclass
class Job:
    """In a manifest, a value that starts with "#" is a digest, and any other is fit to show."""

    inputs: Resolved = field(default_factory=dict)
    key: Key = Key("")  # noqa: RUF009
    manifest: dict[str, str] = field(default_factory=dict)
    sources: dict[str, SourceFile] = field(default_factory=dict)
    stored: list[Blob] = field(default_factory=list)
    files: list[LocalFile] = field(default_factory=list)
    tools: dict[Path, list[LocalFile]] = field(default_factory=dict)
    readable: list[Path] = field(default_factory=list)  # Unkeyed places.
    folders: list[Path] = field(default_factory=list)  # Where only the declared files may be read.
    memos: dict[str, dict[str, str]] = field(default_factory=dict)  # By argument: what each is kept under.


class Workspace:
    """What one build sees outside the store. Modules, tools and lazy inputs stay as they were first found."""

    def __init__(self, project: Project, history: History, store: Path) -> None:
        self.project, self.root, self.history = project, project.root, history
        self.environ = {name: text for name, text in os.environ.items() if name not in SECRETS}
        self.hasher = Hasher(history, self.root, (self.root / "build", store))
        self.code = Code(self.root, self.hasher, history)
        self.tools: dict[str, tuple[Path, Digest, list[LocalFile]]] = {}
        self.lazy: dict[Lazy, Any] = {}


def resolve(value: Any, workspace: Workspace, results: Results) -> Job:
    """An input that is no stage's argument, such as what a target delivers."""
    resolver = Resolver(workspace, results)
    resolver.job.inputs = resolver.resolve(value, "")
    return resolver.job


def shown(value: Any, limit: int = SHORT) -> str:
    text = canonical(value)
    return text.decode() if len(text) <= limit else f"#{digest_of(text)}"


def _blob_shown(blob: Blob) -> str:
    if blob.kind == "value" and blob.inline and blob.size <= SHORT and b"\0" not in blob.inline:
        return blob.inline.decode()
    return f"#{blob.digest} {blob.kind}"


def _child(where: str, name: str) -> str:
    return f"{where}.{name}" if name.isidentifier() else f"{where}[{json.dumps(name)}]"


class Resolver:
    """One pass over an input gives both what the stage is handed and the ingredients that stand for it."""

    def __init__(self, workspace: Workspace, results: Results) -> None:
        self.workspace = workspace
        self.results = results
        self.job = Job()

    def resolve(self, value: Any, where: str) -> Resolved:
        workspace, job = self.workspace, self.job
        match value:
            case Stage() | Family():
                return self._stored(self.results(value), where)
            case Output(stage, path):
                return self._stored(select(self.results(stage), path, stage.name), where)
            case Built(target):
                return self.resolve(workspace.project.outputs(target), where)
            case Merged(folders):
                return self.resolve(self._merge(folders), where)
            case Lazy(make):
                if value not in workspace.lazy:
                    workspace.lazy[value] = make()
                return self.resolve(workspace.lazy[value], where)
            case Blob():
                return self._stored(value, where)
            case File(path):
                local = workspace.hasher.file(workspace.root / path)
                return self._file(local, f"{local.path.name} (as {where})")
            case LocalFile():
                return self._file(value, where)
            case Files():
                folder = workspace.hasher.folder(value)
                job.folders.append(folder.path)
                job.manifest[f"folder {where}"] = "files"
                for name, local in folder.files.items():
                    self._file(local, name if where == "inputs" else f"{name} (in {where})")
                return folder
            case Tool(name):
                return self._tool(str(name), where)
            case Function(name):
                self.add_function(name)
                job.manifest[f"function {where}"] = name
                return value
            case Unkeyed(plain):
                job.readable += _paths_in(plain, workspace.root)
                job.manifest[f"unkeyed {where}"] = "any"
                return Given(plain)
            case bytes():
                job.manifest[f"input {where}"] = f"#{digest_of(value)} bytes"
                return Given(value)
            case Mapping() if value and all(isinstance(name, str) for name in value):
                return {name: self.resolve(value[name], _child(where, name)) for name in sorted(value)}
            case list() | tuple() if not all(isinstance(item, str | int | float) for item in value):
                return [self.resolve(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return self._literal(value, where)

    def add_function(self, function: str) -> None:
        self.add_code(function)
        self._add_sources({name: self.workspace.code.source(name) for name in CODEC_MODULES})
        self.add_libraries(CODEC_LIBRARIES)

    def add_libraries(self, names: Sequence[str]) -> None:
        for name in names:
            self.job.manifest[f"library {name}"] = self.workspace.code.libraries.version(name)

    def add_code(self, function: str) -> None:
        closure = self.workspace.code.closure(function.partition(":")[0])
        self._add_sources(closure.sources)
        self.job.manifest |= {f"library {name}": version for name, version in closure.libraries.items()}
        self.job.manifest["Python"] = PYTHON

    def _add_sources(self, sources: dict[str, SourceFile]) -> None:
        self.job.sources |= sources
        for name, source in sources.items():
            file = name.replace(".", "/") + ("/__init__.py" if source.path.stem == "__init__" else ".py")
            self.job.manifest[f"code {file}"] = f"#{source.fingerprint}"

    def _stored(self, tree: Tree, where: str) -> Tree:
        if isinstance(tree, Blob):
            self.job.stored.append(tree)
            self.job.manifest[f"input {where}"] = _blob_shown(tree)
            return tree
        if not tree:
            self.job.manifest[f"input {where}"] = "{}"
        return {name: self._stored(tree[name], _child(where, name)) for name in sorted(tree)}

    def _literal(self, value: Any, where: str) -> Resolved:
        if hasattr(value, "__attrs_attrs__"):
            from ipubuild.codec import unstructure

            return self.resolve(unstructure(value), where)
        try:
            plain = json.loads(canonical(value))
        except TypeError:
            raise BuildError(
                f"The input {where} is a {type(value).__name__}, which cannot be keyed. "
                "Pass JSON, bytes or an attrs instance, or wrap a path in File, Files, Tool or Unkeyed."
            ) from None
        self.job.manifest[f"option {where}"] = shown(plain)
        return Given(plain)

    def _file(self, local: LocalFile, label: str) -> LocalFile:
        self.job.files.append(local)
        self.job.manifest[f"file {label}"] = f"#{local.blob.digest} {local.blob.kind}"
        return local

    def _tool(self, name: str, where: str) -> Given:
        workspace = self.workspace
        if name not in workspace.tools:
            found = None if "/" in name else shutil.which(name, path=workspace.environ.get("PATH"))
            path = workspace.root / Path(found or name).expanduser()
            if not path.exists():
                raise BuildError(f"The tool {name!r} is neither on PATH nor a file or folder.")
            workspace.tools[name] = (path, *workspace.hasher.tool(path))
        path, digest, files = workspace.tools[name]
        self.job.tools[path] = files
        self.job.manifest[f"tool {path.name} (as {where})"] = f"#{digest}"
        return Given(path)

    def _merge(self, folders: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for folder in folders:
            for name, file in files_of(resolve(folder, self.workspace, self.results).inputs).items():
                if merged.setdefault(name, file) != file:
                    raise BuildError(f"Two different files are named {name}.")
        return merged


def _paths_in(value: Any, root: Path) -> list[Path]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [path for item in items for path in _paths_in(item, root)]
    return [root / value] if isinstance(value, Path | str) and value else []
