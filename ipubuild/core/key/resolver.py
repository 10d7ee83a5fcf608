"""Works out what an input holds, and the ingredients of a key that stand for it."""

import importlib
import json
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core import observed
from ipubuild.core.declare.inputs import Built, File, Files, Function, Lazy, Merged, Sections, Tool, Unkeyed
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.results import Memo
from ipubuild.core.declare.stage import Family, Node, Output, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.events import Done
from ipubuild.core.files import expand_home
from ipubuild.core.key.closure import Code
from ipubuild.core.key.content import Given, LocalFile, Resolved, SourceFile, by_name, files_of, select
from ipubuild.core.key.hashing import Hasher, Search, SectionedFile
from ipubuild.core.key.history import History
from ipubuild.core.key.labels import blob_shown, child, quoted, shown
from ipubuild.core.key.literals import Literals, unkeyable
from ipubuild.core.key.outside import Outside
from ipubuild.core.key.work_tree import WorkTree
from ipubuild.core.key.working_folder import WorkingFolder
from ipubuild.core.places import USUAL_BASE
from ipubuild.core.store.blob import Blob, Key, Tree, digest_of
from ipubuild.core.store.policy import Policy
from ipubuild.core.store.records import Record, Revoked, canonical
from ipubuild.core.store.remote.settings import SECRETS

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ANY_PYTHON = "any"
# A function's result also depends on how it is encoded.
CODEC_MODULES = (
    "ipubuild.core.codec",
    "ipubuild.core.codec.reading",
    "ipubuild.core.codec.writing",
    "ipubuild.core.run.outputs",
    "ipubuild.core.run.values",
    "ipubuild.core.key.typed",
    "ipubuild.core.typeinfo",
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
    Sections,
    Tool,
    Function,
    Unkeyed,
    Memo,
)

Results = Callable[[Node], Tree]


@dataclass
class Toolbox:
    """Where a command's tools are. See tools.py."""

    paths: dict[str, Path] = field(default_factory=dict)  # Of the declared ones, by their names in facts.
    anchors: dict[str, Path] = field(default_factory=dict)
    program: Path | None = None  # Unless that is in its working folder.

    @property
    def named(self) -> dict[str, str]:
        """What each placeholder stands for."""
        return {label.partition(".")[2]: str(path) for label, path in self.paths.items() if "." in label}


@dataclass
class Job:
    """In a manifest, a value that starts with "#" is a digest, and any other is fit to show."""

    code: Code  # As it was when the stage was keyed.
    inputs: Resolved = field(default_factory=dict)
    key: Key = Key("")  # noqa: RUF009
    manifest: dict[str, str] = field(default_factory=dict)
    sources: dict[str, SourceFile] = field(default_factory=dict)
    stored: list[Blob] = field(default_factory=list)
    files: list[LocalFile] = field(default_factory=list)
    sections: list[tuple[Sections, dict[str, SectionedFile]]] = field(default_factory=list)
    tools: dict[Path, list[LocalFile]] = field(default_factory=dict)
    readable: list[Path] = field(default_factory=list)  # Unkeyed places.
    folders: list[Path] = field(default_factory=list)  # Where only the declared files may be read.
    memos: dict[str, dict[str, str]] = field(default_factory=dict)  # By argument: what each is kept under.
    environments: list[str] = field(default_factory=list)  # The project's, to link into a command's folder.
    toolbox: Toolbox = field(default_factory=Toolbox)
    # For a run:
    revoked: Mapping[Key, Revoked] = field(default_factory=dict)  # The revocations that it knows of.
    known: list[Record] = field(default_factory=list)  # The verdicts that it knows of.
    private: list[Done] = field(default_factory=list)  # The results that it reads, and the team does not get.
    forerunners: Sequence["Forerunner"] = ()  # Each follows its own.
    # For a traced stage, whose `key` is only its first:
    folder: WorkingFolder | None = None  # A command's.
    facts: dict[str, str] = field(default_factory=dict)  # Those about that folder that were asked for.
    places: dict[str, list[Path]] = field(default_factory=dict)  # Of its tools and inputs, by argument.


class Forerunner(NamedTuple):
    """A stage that another needs, and whose work that one finds in the scratch folder that they share."""

    stage: Stage
    job: Job
    key: Key  # Of its result.


class Workspace:
    """What one build sees outside the store. It looks at each thing once, until a task may change it."""

    def __init__(self, project: Project, history: History, store: Path, policy: Policy) -> None:
        self.project, self.root, self.history, self.salt = project, project.root, history, policy.salt
        self.places = policy.places
        self.from_empty = False  # Whether a result may not rest on what an earlier build left in scratch.
        self.is_throwaway = False  # Whether this copy of the project will never be built again.
        self.work_setting = "" if policy.places == USUAL_BASE else policy.work_setting
        self.environ = {name: text for name, text in os.environ.items() if name not in SECRETS}
        self.hasher = Hasher(history, self.root, (self.root / "build", store), WorkTree.of(self.environ))
        self.outside = Outside(self.hasher, self.environ, self.root)
        self.look_afresh()

    def look_afresh(self) -> None:
        """An ordinary task, a delivery or an action may have changed any file."""
        importlib.invalidate_caches()
        self.code = Code(self.root, self.hasher, self.history)
        self.tool = cache(self.hasher.tool)
        self.locate, self.real = cache(self._locate), cache(observed.resolved)
        self.lazy: dict[Lazy, Any] = {}
        self.look_again()

    def look_again(self) -> None:
        """Traced stages have most files in common. Each is looked at once, until something runs."""
        self.facts: dict[str, str] = {}
        self.where, self.in_tool = cache(self._where), cache(self.outside.in_tool)
        self.inputs: dict[Search, dict[str, LocalFile]] = {}

    def _locate(self, tool: str) -> Path:
        found = None if "/" in tool else observed.which(tool, self.environ.get("PATH", os.defpath))
        path = self.root / expand_home(found or tool, f"The tool {tool!r}")
        with prefixed(f"Cannot look for the tool {tool!r}", OSError):
            if not (observed.exists(path) or path.exists()):  # The second says why it cannot look.
                raise BuildError(f"The tool {tool!r} is neither on PATH nor a file or folder.")
        return path

    def _where(self, paths: tuple[Path, ...], from_root: bool) -> str:
        """Returns a digest of where these really are."""
        real = list(map(observed.resolved, paths))
        return shown(list(map(self.hasher.shown if from_root else str, real)), limit=0)


def is_for_any_python(manifest: Mapping[str, str]) -> bool:
    return manifest.get("Python") == ANY_PYTHON


def resolve(value: Any, workspace: Workspace, results: Results) -> Job:
    """An input that is no stage's argument, such as what a target delivers."""
    resolver = Resolver(workspace, results)
    resolver.job.inputs = resolver.resolve(value, "")
    return resolver.job


class Resolver:
    """One pass over an input gives both what the stage is handed and the ingredients that stand for it."""

    def __init__(self, workspace: Workspace, results: Results, reader: str = "") -> None:
        """`reader` names the stage whose inputs these are."""
        self.workspace, self.reader = workspace, reader
        self.results = results
        self.job = Job(workspace.code)
        self._literals = Literals(self.job.manifest, self._resolve)

    def resolve(self, value: Any, name: str) -> Resolved:
        """`name` is the argument's, or empty for an input that is no argument."""
        self._literals.is_argument = bool(name)
        try:
            return self._resolve(value, name if name.isidentifier() or not name else json.dumps(name))
        except RecursionError:
            raise BuildError(f"The input {name} is circular, or nested too deeply.") from None

    def _resolve(self, value: Any, where: str) -> Resolved:
        if type(value) is Blob:  # A delivery may have thousands.
            self._literals.declared += 1
            return self._stored(value, where)
        if not isinstance(value, _DECLARED):
            return self._literals.resolve(value, where)
        self._literals.declared += 1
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
                if value not in (known := workspace.lazy):
                    known[value] = {} if value.is_recheck and not workspace.project.has_run_tasks else make()
                return self._resolve(known[value], where)
            case File(path):
                with observed.apart(self.reader, self.reader):
                    local = workspace.hasher.file(workspace.root / path)
                return self._file(local, f"{quoted(local.path.name)} (as {where})")
            case LocalFile():
                return self._file(value, where)
            case Files():
                folder = workspace.hasher.folder(value, self.reader)
                job.folders.append(folder.path)
                job.manifest[f"folder {where}"] = "files"
                for name, local in folder.files.items():
                    self._file(local, quoted(name) + ("" if where == "inputs" else f" (in {where})"))
                return folder
            case Sections():
                return self._sections(value, where)
            case Tool(name):
                return Given(self.add_tool(str(name), where))
            case Function(name):
                self.add_function(name)
                job.manifest[f"function {where}"] = name
                return value
            case Unkeyed(plain):
                _check_sendable(plain, where)
                job.readable += _paths_in(plain, workspace.root)
                job.manifest[f"unkeyed {where}"] = "any"
                return Given(plain)
        raise unkeyable(value, where)

    def add_function(self, function: str) -> None:
        self.add_code(function)
        self._add_sources({name: self.job.code.source(name) for name in CODEC_MODULES})
        self.add_libraries(CODEC_LIBRARIES)

    def add_tool(self, name: str, where: str) -> Path:
        path = self.workspace.locate(name)
        digest, self.job.tools[path] = self.workspace.tool(path)
        self.job.manifest[f"tool {quoted(path.name)} (as {where})"] = f"#{digest}"
        return path

    def add_libraries(self, names: Sequence[str]) -> None:
        libraries = self.job.code.libraries.with_requirements(names)
        self.job.manifest |= {f"library {name}": identity for name, identity in libraries.items()}

    def add_code(self, function: str) -> None:
        closure = self.job.code.closure(function.partition(":")[0])
        self._add_sources(closure.sources)
        self.job.manifest |= {f"library {name}": version for name, version in closure.libraries.items()}
        self.job.manifest["Python"] = PYTHON

    def allow_any_python(self) -> None:
        manifest, libraries = self.job.manifest, self.job.code.libraries
        for kind, _, name in [ingredient.partition(" ") for ingredient in manifest]:
            if kind == "library":
                manifest[f"library {name}"] = libraries.identity(name, any_python=True)
        manifest["Python"] = ANY_PYTHON

    def _add_sources(self, sources: dict[str, SourceFile]) -> None:
        self.job.sources |= sources
        for name, source in sources.items():
            file = name.replace(".", "/") + ("/__init__.py" if source.path.stem == "__init__" else ".py")
            self.job.manifest[f"code {file}"] = f"#{source.fingerprint}"

    def _stored(self, tree: Tree, where: str) -> Tree:
        if isinstance(tree, Blob):
            self.job.stored.append(tree)
            self.job.manifest[f"input {where}"] = blob_shown(tree)
            return tree
        if not tree:
            self.job.manifest[f"input {where}"] = "empty"
        return {name: self._stored(tree[name], child(where, name)) for name in sorted(tree)}

    def _file(self, local: LocalFile, label: str) -> LocalFile:
        self.job.files.append(local)
        self.job.manifest[f"file {label}"] = f"#{local.blob.digest} {local.blob.kind}"
        return local

    def _sections(self, sections: Sections, where: str) -> Given:
        job, files = self.job, self.workspace.hasher.sections(sections)
        job.sections.append((sections, files))
        job.folders.append(self.workspace.root / sections.files.folder)
        job.manifest[f"folder {where}"] = "sections"
        for name, file in files.items():
            job.manifest[f"file {quoted(name)} (in {where})"] = f"#{digest_of(canonical(file.digests))}"
        return Given({name: files[name].digests for name in sorted(files)})

    def _merge(self, folders: Any) -> dict[str, Any]:
        resolved = (
            self.results(each)
            if isinstance(each, Stage)
            else resolve(each, self.workspace, self.results).inputs
            for each in folders
        )
        return by_name(entry for folder in resolved for entry in files_of(folder).items())


def _check_sendable(value: Any, where: str) -> None:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BuildError(f"The input {where} cannot be sent to a stage's process: {error}") from None


def _paths_in(value: Any, root: Path) -> list[Path]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [path for item in items for path in _paths_in(item, root)]
    return [root / value] if isinstance(value, Path | str) and value else []
