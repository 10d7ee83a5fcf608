"""The source stage of a graph with random weights."""

from attrs import frozen

from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Identity, digest_of
from ipubuild.ipu.models.inputs import seeds


@frozen
class Seeds:
    tensors: dict[str, Identity]
    digest: str


def seed(graph: Graph, seed: int) -> Seeds:
    tensors = seeds.weights(graph, seed)
    return Seeds({**tensors}, digest_of(tensors))
