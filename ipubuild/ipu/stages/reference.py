"""Evaluates a graph in FP32 on the validation inputs, once for all the packages that are judged by them."""

from pathlib import Path
from typing import Any

from ipubuild.core.declare.results import progress
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.reference import parallel
from ipubuild.ipu.models.reference.outputs import Reference


def of_graph(
    graph: Graph,
    tensors: dict[str, Identity],
    location: Location,
    reader: Reader,
    preparation: dict[str, Any],
    files: dict[str, Path],
    rule: str,
) -> Reference:
    inputs = [batch.inputs for batch in samples.for_graph(graph, files, preparation, rule, "validate")]
    with parallel.evaluating(graph, reader(tensors, location, progress), inputs) as outputs:
        return Reference.collected(outputs, len(inputs))
