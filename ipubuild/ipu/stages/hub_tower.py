"""Fetches a tower from the hub: its small files first, so that it can be refused before the long download."""

from pathlib import Path

from ipubuild.core.declare.results import progress, warn
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.architectures import description
from ipubuild.ipu.models.checkpoints import hub, layout, tokenizer
from ipubuild.ipu.stages import tower


def describe(
    model: str,
    commit: str,
    folders: dict[str, Path],
    part: str = "vision",
    may_assume: bool = False,
    batch: int = 1,
    rule: str = "",
    settings: Settings | None = None,
) -> tower.Tower:
    """`may_assume` is in the key, so what was assumed offline is never a hit for a build that can ask.

    The last three are only for refusing a model that cannot fit.
    """
    snapshot = _configured(model, commit, folders, part, may_assume)
    described = description.describe(snapshot.folder, part)
    require_room(tower.outline(described, batch, rule), settings)
    return tower.with_shapes(described, snapshot.with_tensors(), part)


def outline(
    model: str,
    commit: str,
    folders: dict[str, Path],
    part: str,
    batch: int,
    rule: str,
    may_assume: bool = False,
) -> Graph:
    folder = _configured(model, commit, folders, part, may_assume).folder
    return tower.outline_of_folder(folder, part, batch, rule)


def _configured(
    model: str, commit: str, folders: dict[str, Path], part: str, may_assume: bool
) -> hub.Snapshot:
    """The snapshot, with the files that describe the tower."""
    snapshot = hub.Snapshot(folders["cache"], model, commit, progress)
    description.architecture(snapshot.with_file(layout.CONFIG).parent, part)
    if part == "text":
        _fetch_tokenizer(snapshot)
    else:
        _fetch_image_processor(snapshot, may_assume)
    return snapshot


def _fetch_tokenizer(snapshot: hub.Snapshot) -> None:
    if not snapshot.fetch_one_of(layout.TOKENIZER) and not snapshot.fetch_one_of(layout.SENTENCEPIECE):
        raise BuildError(f"{snapshot.model}: the hub has no {layout.TOKENIZER}; name a folder that has one")
    snapshot.fetch_one_of(layout.TOKENIZER_CONFIG)
    if not tokenizer.special_token(snapshot.folder, "pad"):
        snapshot.fetch_one_of(layout.SPECIAL_TOKENS)


def _fetch_image_processor(snapshot: hub.Snapshot, may_assume: bool) -> None:
    try:
        snapshot.fetch_one_of(layout.PROCESSOR)
    except hub.Unreachable as error:
        if not may_assume:
            raise BuildError(
                f"{error}. With HF_HUB_OFFLINE=1, a cached {layout.PREPROCESSOR} serves"
            ) from None
        warn(f"the hub could not be asked for {layout.PROCESSOR}, which would outrank {layout.PREPROCESSOR}.")
    if not description.nested_processor(snapshot.folder):
        snapshot.fetch_one_of(layout.PREPROCESSOR)
