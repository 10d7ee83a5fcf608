"""A target's stages and delivered files, by digest. Verdicts and their logs are no part of either."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipubuild.engine.build import Engine
from ipubuild.engine.content import LocalFile
from ipubuild.engine.declare.inputs import Merged
from ipubuild.engine.declare.stage import Node, Output, Stage, Target, Targets, in_order
from ipubuild.engine.folders import FileContent, files_of
from ipubuild.store.blob import Blob, Tree, digest_of, leaves
from ipubuild.store.records import canonical

ONLY_VERDICTS = "it delivers nothing but verdicts"


@dataclass(frozen=True)
class Build:
    stages: list[Stage]  # Each after those that it reads.
    files: dict[str, FileContent]

    @property
    def digests(self) -> dict[str, str]:
        return {name: blob_of(entry).digest for name, entry in sorted(self.files.items())}


def build(engine: Engine, target: Target) -> Build:
    """Settles the stages, from the cache where it can. It fetches no bytes for that, and delivers nothing."""

    def outputs(node: Node) -> Tree:
        if isinstance(node, Stage):
            return engine.ensure(node).outputs
        return {key: outputs(stage) for key, stage in engine.members(node).items()}

    wanted = without_verdicts(target.outputs)
    stages = [stage for stage in settled(engine, wanted, engine.project.target) if stage.pool != "verdict"]
    return Build(stages, files_of(engine.keys.resolve(wanted, outputs).inputs))


def without_verdicts(outputs: Any) -> Any:
    """What a target delivers, less its verdicts."""
    if isinstance(outputs, Merged):
        folders = [kept for folder in outputs.folders if (kept := without_verdicts(folder)) != {}]
        return Merged(folders) if folders else {}
    if isinstance(outputs, Mapping):
        return {name: kept for name, value in outputs.items() if (kept := without_verdicts(value)) != {}}
    stage = outputs.stage if isinstance(outputs, Output) else outputs
    return {} if isinstance(stage, Stage) and stage.pool == "verdict" else outputs


def has_products(target: Target) -> bool:
    return bool(without_verdicts(target.outputs) != {})


def settled(engine: Engine, value: Any, targets: Targets | None = None) -> list[Stage]:
    """Every stage behind an input, with the members of families and all that those read."""
    engine.ensure_all(value)
    seen: dict[Node, None] = {}

    def visit(value: Any) -> None:
        for node in in_order(value, targets, skip=seen):
            if not isinstance(node, Stage):
                visit(engine.members(node))
            seen[node] = None

    visit(value)
    return [node for node in seen if isinstance(node, Stage)]


def digest_of_outputs(outputs: Tree) -> str:
    if isinstance(outputs, Blob):
        return outputs.digest
    return digest_of(canonical({name: blob.digest for name, blob in leaves(outputs)}))


def blob_of(entry: FileContent) -> Blob:
    return entry.blob if isinstance(entry, LocalFile) else entry


def path_of(engine: Engine, entry: FileContent) -> Path:
    """A file to read, which lasts until the engine closes."""
    path: Path = engine.load(entry, Path)
    return path
