"""Works out what an input holds, and the ingredients of a key that stand for it."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipubuild.engine.content import Given, LocalFile, Resolved, SourceFile
from ipubuild.engine.declare.inputs import Built, File, Files, Function, Lazy, Merged, Tool, Unkeyed
from ipubuild.engine.declare.stage import Family, Node, Output, Stage
from ipubuild.engine.folders import files_of, select
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Key, Tree, digest_of
from ipubuild.store.records import canonical

if TYPE_CHECKING:
    from ipubuild.engine.key.manifest import Keys

SHORT = 80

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

    def __init__(self, keys: "Keys", results: Results) -> None:
        self.keys = keys
        self.results = results
        self.job = Job()

    def resolve(self, value: Any, where: str) -> Resolved:
        keys, job = self.keys, self.job
        match value:
            case Stage() | Family():
                return self._stored(self.results(value), where)
            case Output(stage, path):
                return self._stored(select(self.results(stage), path, stage.name), where)
            case Built(target):
                return self.resolve(keys.targets(target).outputs, where)
            case Merged(folders):
                return self.resolve(self._merge(folders), where)
            case Lazy(make):
                if value not in keys.lazy:
                    keys.lazy[value] = make()
                return self.resolve(keys.lazy[value], where)
            case Blob():
                return self._stored(value, where)
            case File(path):
                local = keys.hasher.file(keys.root / path)
                return self._file(local, f"{local.path.name} (as {where})")
            case LocalFile():
                return self._file(value, where)
            case Files():
                folder = keys.hasher.folder(value)
                job.folders.append(folder.path)
                job.manifest[f"folder {where}"] = "files"
                for name, local in folder.files.items():
                    self._file(local, name if where == "inputs" else f"{name} (in {where})")
                return folder
            case Tool(name):
                return self._tool(str(name), where)
            case Function(name):
                self.add_code(name)
                job.manifest[f"function {where}"] = name
                return value
            case Unkeyed(plain):
                job.readable += _paths_in(plain, keys.root)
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

    def add_code(self, function: str) -> None:
        closure = self.keys.code.closure(function.partition(":")[0])
        self.add_sources(closure.sources)
        self.job.manifest |= {f"library {name}": version for name, version in closure.libraries.items()}

    def add_sources(self, sources: dict[str, SourceFile]) -> None:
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
        keys = self.keys
        if name not in keys.tools:
            found = None if "/" in name else shutil.which(name, path=keys.environ.get("PATH"))
            path = keys.root / Path(found or name).expanduser()
            if not path.exists():
                raise BuildError(f"The tool {name!r} is neither on PATH nor a file or folder.")
            keys.tools[name] = (path, *keys.hasher.tool(path))
        path, digest, files = keys.tools[name]
        self.job.tools[path] = files
        self.job.manifest[f"tool {path.name} (as {where})"] = f"#{digest}"
        return Given(path)

    def _merge(self, folders: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for folder in folders:
            for name, file in files_of(self.keys.resolve(folder, self.results).inputs).items():
                if merged.setdefault(name, file) != file:
                    raise BuildError(f"Two different files are named {name}.")
        return merged


def _paths_in(value: Any, root: Path) -> list[Path]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [path for item in items for path in _paths_in(item, root)]
    return [root / value] if isinstance(value, Path | str) and value else []
