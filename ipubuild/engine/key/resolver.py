"""Works out what an input holds, and the ingredients of a key that stand for it."""

import json
import os
import pickle
import shutil
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from ipubuild import typeinfo
from ipubuild.engine.content import Given, LocalFile, Resolved, SourceFile, files_of, select
from ipubuild.engine.declare.inputs import Built, File, Files, Function, Lazy, Merged, Tool, Unkeyed
from ipubuild.engine.declare.results import Memo
from ipubuild.engine.declare.stage import Family, Node, Output, Stage
from ipubuild.engine.declare.target import Project
from ipubuild.engine.history import History
from ipubuild.engine.key.closure import Code
from ipubuild.engine.key.hashing import Hasher
from ipubuild.engine.literals import Form, Typed
from ipubuild.errors import BuildError, prefixed
from ipubuild.store.blob import Blob, Digest, Key, Tree, digest_of
from ipubuild.store.records import canonical
from ipubuild.store.remote.settings import SECRETS

SHORT = 80
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# A function's result also depends on how it is encoded.
CODEC_MODULES = (
    "ipubuild.codec",
    "ipubuild.codec.reading",
    "ipubuild.codec.writing",
    "ipubuild.engine.literals",
    "ipubuild.engine.run.values",
    "ipubuild.typeinfo",
)
CODEC_LIBRARIES = ("attrs", "cattrs")

_DECLARED = (
    Stage,
    Family,
    Output,
    Built,
    Merged,
    Lazy,
    Blob,
    File,
    LocalFile,
    Files,
    Tool,
    Function,
    Unkeyed,
    Memo,
)
_FIELD_COLLECTIONS = (set, frozenset, deque, range)  # Like paths, they may be fields but not arguments.
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})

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


def _quoted(file: str) -> str:
    """A file's name in a label, where it must not pass for the part that says which argument it is in."""
    return json.dumps(file) if " (" in file or file.startswith('"') else file


class Resolver:
    """One pass over an input gives both what the stage is handed and the ingredients that stand for it."""

    def __init__(self, workspace: Workspace, results: Results) -> None:
        self.workspace = workspace
        self.results = results
        self.job = Job()
        self._is_argument = False
        self._instances = 0  # How many instances with fields enclose the value at hand.
        self._declared = 0  # How many inputs so far were no literals.

    def resolve(self, value: Any, name: str) -> Resolved:
        """`name` is the argument's, or empty for an input that is no argument."""
        self._is_argument = bool(name)
        try:
            return self._resolve(value, name if name.isidentifier() or not name else json.dumps(name))
        except RecursionError:
            raise BuildError(f"The input {name} is circular, or nested too deeply.") from None

    def _resolve(self, value: Any, where: str) -> Resolved:
        if not isinstance(value, _DECLARED):
            return self._literal(value, where)
        self._declared += 1
        workspace, job = self.workspace, self.job
        match value:
            case Stage() | Family():
                return self._stored(self.results(value), where)
            case Output(stage, path):
                return self._stored(select(self.results(stage), path, stage.name), where)
            case Built(target):
                return self._resolve(workspace.project.outputs(target), where)
            case Merged(folders):
                return self._resolve(self._merge(folders), where)
            case Lazy(make):
                if value not in workspace.lazy:
                    workspace.lazy[value] = make()
                return self._resolve(workspace.lazy[value], where)
            case Blob():
                return self._stored(value, where)
            case File(path):
                local = workspace.hasher.file(workspace.root / path)
                return self._file(local, f"{_quoted(local.path.name)} (as {where})")
            case LocalFile():
                return self._file(value, where)
            case Files():
                folder = workspace.hasher.folder(value)
                job.folders.append(folder.path)
                job.manifest[f"folder {where}"] = "files"
                for name, local in folder.files.items():
                    self._file(local, _quoted(name) + ("" if where == "inputs" else f" (in {where})"))
                return folder
            case Tool(name):
                return self._tool(str(name), where)
            case Function(name):
                self.add_function(name)
                job.manifest[f"function {where}"] = name
                return value
            case Unkeyed(plain):
                _check_sendable(plain, where)
                job.readable += _paths_in(plain, workspace.root)
                job.manifest[f"unkeyed {where}"] = "any"
                return Given(plain)
        raise _unkeyable(value, where)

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
            self.job.manifest[f"input {where}"] = "empty"
        return {name: self._stored(tree[name], _child(where, name)) for name in sorted(tree)}

    def _literal(self, value: Any, where: str) -> Resolved:
        kind = type(value)
        if kind in _JSON_SCALARS:
            return self._option(value, where)
        if kind is bytes:
            self.job.manifest[f"input {where}"] = f"#{digest_of(value)} bytes"
            return Given(value)
        if kind is list or kind is tuple:
            if all(type(item) in (str, int, float, bool) for item in value):
                return self._option(list(value), where)
            return self._items(value, where)
        if typeinfo.has_fields(kind) and not isinstance(value, Enum):
            return self._instance(value, where)
        if isinstance(value, Mapping):
            return self._mapping(value, where)
        return self._other(value, where)

    def _option(self, plain: Any, where: str) -> Given:
        with prefixed(f"The input {where} cannot be keyed", ValueError):
            _check_texts(plain if isinstance(plain, list) else [plain])
            self.job.manifest[f"option {where}"] = shown(plain)
        return Given(plain)

    def _items(self, items: Iterable[Any], where: str) -> list[Resolved]:
        return [self._resolve(item, f"{where}[{index}]") for index, item in enumerate(items)]

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Resolved:
        has_class = self._is_argument and isinstance(value, dict) and type(value) not in (dict, defaultdict)
        are_names = all(type(key) is str or (isinstance(key, str) and not self._is_argument) for key in value)
        if has_class or not are_names:
            keys = value if isinstance(value, OrderedDict) else _ordered(value)
            pairs = [self._items((key, value[key]), f"{where}[{index}]") for index, key in enumerate(keys)]
            return self._typed(value if has_class else {}, "pairs", pairs, where)
        if not value:
            return self._option({}, where)
        with prefixed(f"The input {where} cannot be keyed", ValueError):
            _check_texts(value)
        return {name: self._resolve(value[name], _child(where, name)) for name in sorted(value)}

    def _instance(self, value: Any, where: str) -> Resolved:
        restored = [name for name in typeinfo.not_rebuilt(value) if hasattr(value, name)]
        taken = [field.name for field in typeinfo.fields_of(value.__class__) if field.parameter]
        declared = self._declared
        self._instances += 1
        names = sorted({*taken, *restored})
        content = {name: self._resolve(getattr(value, name), _child(where, name)) for name in names}
        self._instances -= 1
        as_dict = None
        if not self._instances and declared == self._declared and not restored:
            from ipubuild import codec

            # The annotations of its fields shape this form, and the stage's key may lack their code.
            with suppress(BuildError):
                as_dict = codec.unstructure(value, type(value))
                self.job.manifest[f"fields {where}"] = f"#{digest_of(codec.encode(value, type(value)))}"
        return self._typed(value, "fields", content, where, restored, as_dict)

    def _other(self, value: Any, where: str) -> Resolved:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            if value.dtype.kind in "biufSU" and type(value.item()) in typeinfo.SCALARS:
                return self._literal(value.item(), where)
        elif isinstance(value, Enum):
            return self._typed(value, "scalar", self._resolve(value.value, f"{where}.value"), where)
        elif isinstance(value, bytes) and not self._is_argument:
            return self._literal(typeinfo.base_value(value), where)
        elif isinstance(value, str | bytes | int | float):
            return self._typed(value, "scalar", self._literal(typeinfo.base_value(value), where), where)
        elif isinstance(value, Path) and self._instances:
            return self._typed(value, "scalar", self._option(str(value), where), where)
        elif isinstance(value, list | tuple) or (self._instances and isinstance(value, _FIELD_COLLECTIONS)):
            items = _ordered(value) if isinstance(value, set | frozenset) else value
            return self._typed(value, "items", self._items(items, where), where)
        raise _unkeyable(value, where)

    def _typed(
        self,
        value: Any,
        form: Form,
        content: Any,
        where: str,
        restored: Sequence[str] = (),
        as_dict: Any = None,
    ) -> Given:
        classes = tuple(map(typeinfo.full_name, type(value).__mro__[:-1]))
        if form != "fields" and not isinstance(value, Enum | Path):
            restored = typeinfo.attributes_of(value)
        self.job.manifest[f"class {where}"] = " ".join([*classes, *restored])
        return Given(Typed(classes, form, content, tuple(restored), as_dict))

    def _file(self, local: LocalFile, label: str) -> LocalFile:
        self.job.files.append(local)
        self.job.manifest[f"file {label}"] = f"#{local.blob.digest} {local.blob.kind}"
        return local

    def _tool(self, name: str, where: str) -> Given:
        workspace = self.workspace
        if name not in workspace.tools:
            found = None if "/" in name else shutil.which(name, path=workspace.environ.get("PATH"))
            with prefixed(f"Cannot look for the tool {name!r}", (RuntimeError, OSError, ValueError)):
                path = workspace.root / Path(found or name).expanduser()
                exists = path.exists()
            if not exists:
                raise BuildError(f"The tool {name!r} is neither on PATH nor a file or folder.")
            workspace.tools[name] = (path, *workspace.hasher.tool(path))
        path, digest, files = workspace.tools[name]
        self.job.tools[path] = files
        self.job.manifest[f"tool {_quoted(path.name)} (as {where})"] = f"#{digest}"
        return Given(path)

    def _merge(self, folders: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for folder in folders:
            for name, file in files_of(resolve(folder, self.workspace, self.results).inputs).items():
                if merged.setdefault(name, file) != file:
                    raise BuildError(f"Two different files are named {name}.")
        return merged


def _unkeyable(value: Any, where: str) -> BuildError:
    return BuildError(
        f"The input {where} is a {type(value).__name__}, which cannot be keyed. "
        "Pass JSON, bytes or an attrs instance, or wrap a path in File, Files, Tool or Unkeyed."
    )


def _check_texts(items: Iterable[Any]) -> None:
    for item in items:
        if isinstance(item, str):
            typeinfo.check_text(item)


def _check_sendable(value: Any, where: str) -> None:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BuildError(f"The input {where} cannot be sent to a stage's process: {error}") from None


def _ordered(items: Iterable[Any]) -> list[Any]:
    """In their own order, or else in that of their text."""
    ordered = sorted(items, key=repr)
    with suppress(TypeError):
        return sorted(ordered)
    return ordered


def _paths_in(value: Any, root: Path) -> list[Path]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [path for item in items for path in _paths_in(item, root)]
    return [root / value] if isinstance(value, Path | str) and value else []
