"""The source and graph stages of an ONNX file."""

from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, digest_of
from ipubuild.ipu.models.onnx import importer
from ipubuild.ipu.models.onnx.file import File, read
from ipubuild.ipu.models.onnx.location import opened


@frozen
class Source:
    """`digest` is of the weights alone, and `content` of the file and all its external data."""

    graph: Graph
    tensors: dict[str, Identity]
    digest: str
    content: str


def external(model: Path, name: str) -> dict[str, list[str]]:
    """The other files that it needs, as the one entry of a family: the next stage has them as inputs."""
    return {"model": read(model, name, Path).external()}


def of_files(model: Path, beside: dict[str, Path], sizes: dict[str, int], name: str) -> Source:
    return _source(read(model, name, beside.__getitem__), sizes)


def of_hub(model: str, commit: str, onnx: str, sizes: dict[str, int], folders: dict[str, Any]) -> Source:
    return _source(opened({"model": model, "commit": commit, "onnx": onnx, **folders}, progress), sizes)


def only(family: dict[str, Source]) -> Source:
    return family["model"]


def graph(imported: Graph) -> Graph:
    """Every model has a stage of this name. New weights leave its input as it was."""
    return imported


def _source(file: File, sizes: dict[str, int]) -> Source:
    imported, digests = importer.imported(file, sizes)
    tensors: dict[str, Identity] = {name: Digested(each) for name, each in digests.items()}
    return Source(imported, tensors, digest_of(tensors), file.content())
