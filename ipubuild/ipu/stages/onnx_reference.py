"""The reference that a package made from an ONNX file is validated against: the file itself."""

from pathlib import Path
from typing import Any

from ipubuild.core.declare.results import progress
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Location
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.onnx.file import read
from ipubuild.ipu.models.onnx.location import found
from ipubuild.ipu.models.onnx.reference import evaluator
from ipubuild.ipu.models.reference.outputs import Reference


def of_file(
    graph: Graph,
    location: Location,
    content: str,
    sizes: dict[str, int],
    outputs: list[str],
    context: int,
    preparation: dict[str, Any],
    files: dict[str, Path],
    rule: str,
) -> Reference:
    batches = samples.for_graph(graph, files, preparation, rule, "validate")
    file = read(*found(location, progress))
    if file.content() != content:
        raise BuildError(f"{file.name} changed since it was read; build again")
    evaluate, whose = evaluator(file, sizes, outputs, context)
    return Reference.collected((evaluate(batch.inputs) for batch in batches), len(batches), whose)
