"""The source, graph and outline stages of an ONNX file."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress
from ipubuild.core.errors import prefixed
from ipubuild.ipu.chip.formats import BYTES
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, digest_of
from ipubuild.ipu.models.onnx import importer
from ipubuild.ipu.models.onnx.beside import inside
from ipubuild.ipu.models.onnx.file import File, read
from ipubuild.ipu.models.onnx.location import found


@frozen
class Wanted:
    """The rule's `[shapes]`, `outputs` and `generate.context`."""

    sizes: dict[str, int]
    outputs: list[str]
    context: int


@frozen
class Source:
    """`digest` is of the weights alone, and `content` of the file and all its external data."""

    graph: Graph
    tensors: dict[str, Identity]
    digest: str
    content: str


def external(model: Path, name: str, wanted: Wanted, settings: Settings) -> dict[str, list[str]]:
    """The other files that it needs, as the one entry of a family: the next stage has them as inputs.

    A model that is too large is refused here, before those files are hashed.
    """
    file = read(model, name, partial(inside, model))
    with prefixed(f"Cannot read the data of {name}", OSError):
        _require_room_for_weights(file, wanted, settings)
    return {"model": file.external()}


def of_files(model: Path, beside: dict[str, Path], wanted: Wanted, name: str) -> Source:
    return _source(read(model, name, beside.__getitem__), wanted)


def of_hub(
    model: str, commit: str, onnx: str, wanted: Wanted, folders: dict[str, Any], settings: Settings
) -> Source:
    file = read(*found({"model": model, "commit": commit, "onnx": onnx, **folders}, progress))
    _require_room_for_weights(file, wanted, settings)
    return _source(file, wanted)


def outline_of_hub(model: str, commit: str, onnx: str, wanted: Wanted, folders: dict[str, Any]) -> Graph:
    file = read(*found({"model": model, "commit": commit, "onnx": onnx, **folders}, progress))
    return importer.outline(file, wanted.sizes, wanted.outputs, wanted.context)


def only(family: dict[str, Source]) -> Source:
    return family["model"]


def graph(imported: Graph, settings: Settings) -> Graph:
    """Every model has a stage of this name. New weights leave its input as it was."""
    require_room(imported, settings)
    return imported


def _require_room_for_weights(file: File, wanted: Wanted, settings: Settings) -> None:
    """Most files have too few numbers to fill the tiles, and are spared a second import."""
    numbers = sum(math.prod(tensor.dims) for tensor in file.every_tensor())
    if numbers * BYTES["fp16"] > settings.tiles * TENSOR_BYTES:
        require_room(importer.outline(file, wanted.sizes, wanted.outputs, wanted.context), settings)


def _source(file: File, wanted: Wanted) -> Source:
    imported, digests = importer.imported(file, wanted.sizes, wanted.outputs, wanted.context)
    tensors: dict[str, Identity] = {name: Digested(each) for name, each in digests.items()}
    return Source(imported, tensors, digest_of(tensors), file.content())
