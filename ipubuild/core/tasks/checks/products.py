"""A target's stages and delivered files, by digest. Verdicts and their logs are no part of either."""

import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ipubuild.core.declare.inputs import Merged
from ipubuild.core.declare.stage import Command, Output, Stage, verdicts_among
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import mentioned
from ipubuild.core.engine.build import Engine
from ipubuild.core.files import environment_of
from ipubuild.core.key.content import FileContent, blob_of, files_of
from ipubuild.core.masking import Mask
from ipubuild.core.observed import stamp_of
from ipubuild.core.run.secrecy import SHORTEST, Secrets
from ipubuild.core.store.records import Record
from ipubuild.core.store.store import Store
from ipubuild.core.tasks.context import Context

ONLY_VERDICTS = "it delivers nothing but verdicts"
T = TypeVar("T")
_COPIES = WeakKeyDictionary[Engine, dict[FileContent, Path]]()  # A task makes several Products of one target.


class Products:
    def __init__(self, context: Context, target: Target) -> None:
        """Settles the stages, from the cache where it can. It fetches no bytes, and delivers nothing."""
        self.engine = engine = context.engine
        self.project, self.target, self.compilers = context.project, target, context.project.compilers
        wanted = without_verdicts(target.outputs)
        engine.settle(wanted)
        stages = [visit.node for visit in engine.graph(wanted) if isinstance(visit.node, Stage)]
        self.results = [engine.ensure(stage) for stage in stages if not stage.is_verdict]
        self.files = dict(sorted(files_of(engine.resolve(wanted).inputs).items()))
        self.digests: dict[str, str] = {name: blob_of(file).digest for name, file in self.files.items()}

    def diverged(self, rows: Mapping[str, Any], store: Store) -> dict[Stage, Record | None]:
        """The stages that another build lacks or gave other outputs for, in order, with its records."""
        found = {}
        for ours in self.results:
            row = rows.get(ours.stage.name)
            theirs = store.records.find(row["key"], ours.stage.pool) if row else None
            if theirs is None or theirs.outputs != ours.outputs:
                found[ours.stage] = theirs
        return found

    def project_files(self) -> list[Path]:
        """Returns those that the build has read so far, less the environments that it has in the project."""
        root, stamps = self.engine.workspace.root, self.engine.workspace.hasher.stamps
        paths = [Path(name) for name, stamp in dict(stamps).items() if stamp and name.startswith(f"{root}/")]
        is_installed = cache(lambda folder: environment_of(folder, root))
        return [path for path in paths if not is_installed(path.parent)]

    def excerpts(self, lines: Callable[[], list[str]], rows: Mapping[str, Any] | None) -> list[str]:
        """Returns lines that quote these outputs and another build's, unless either holds a secret."""
        theirs = (row.get("secret") for row in (rows or {}).values())
        if secret := next(filter(None, [*(done.record.secret for done in self.results), *theirs]), ""):
            return [f"It is not quoted, as an output holds the value of {secret}."]
        return list(map(self.mask, lines()))

    @cached_property
    def mask(self) -> Mask:
        """Hides the whole project's secrets."""
        found = Secrets(self.project, self.engine.workspace.environ).everywhere
        return Mask({name: text for name, text in found.items() if len(text) >= SHORTEST})

    def path(self, file: FileContent) -> Path:
        """A copy to read, which lasts until the cache closes."""
        if file not in (copies := _COPIES.setdefault(self.engine, {})):
            copies[file] = self.engine.load(file, Path)
        return copies[file]

    def read(self, name: str, reader: Callable[[Path], T]) -> T:
        """`reader` gets the file in build/T/ if that has the right bytes throughout, and else a copy."""
        file, delivered = self.files[name], self.project.root / "build" / self.target.name / name
        if stamp := self._stamp_if_same(delivered, file):
            found = reader(delivered)
            if self._stamp_if_same(delivered, file) == stamp:
                return found
        return reader(self.path(file))

    def _stamp_if_same(self, path: Path, file: FileContent) -> str:
        with suppress(OSError):
            status, wanted = path.lstat(), blob_of(file)
            may_be = stat.S_ISREG(status.st_mode) and status.st_size == wanted.size
            if may_be and self.engine.workspace.hasher.digest(str(path), status) == wanted.digest:
                return stamp_of(status)
        return ""


def without_verdicts(outputs: Any) -> Any:
    """What a target delivers, less its verdicts."""
    if isinstance(outputs, Merged):
        folders = [kept for folder in outputs.folders if (kept := without_verdicts(folder)) != {}]
        return Merged(folders) if folders else {}
    if isinstance(outputs, Mapping):
        return {name: kept for name, value in outputs.items() if (kept := without_verdicts(value)) != {}}
    stage = outputs.stage if isinstance(outputs, Output) else outputs
    return {} if isinstance(stage, Stage) and stage.is_verdict else outputs


def verdict_files(target: Target) -> list[str]:
    """The files and folders that its verdicts deliver."""
    functions = [stage.function for stage in verdicts_among(mentioned(target.outputs))]
    names = [name for function in functions if isinstance(function, Command) for name in function.outputs]
    if isinstance(target.outputs, Mapping):
        names += target.outputs.keys() - without_verdicts(target.outputs).keys()
    return names


def has_products(target: Target) -> bool:
    return bool(without_verdicts(target.outputs) != {})
