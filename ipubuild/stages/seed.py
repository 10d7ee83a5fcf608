"""The source stage of a graph with random weights."""

from attrs import frozen

from ipubuild.compiler.graph.ir import Graph
from ipubuild.models.checkpoints import seeded
from ipubuild.models.checkpoints.weights import Identity


@frozen
class Seeds:
    tensors: dict[str, Identity]


def seed(graph: Graph, seed: int) -> Seeds:
    return Seeds({**seeded.weights(graph, seed)})
