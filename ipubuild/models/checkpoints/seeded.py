"""Random weights and inputs that are the same on every CPU and in every numpy: BLAKE3 is the generator."""

import math

import numpy as np
from attrs import frozen
from blake3 import blake3
from numpy.typing import NDArray

from ipubuild.compiler.graph import ir


@frozen
class Seeded:
    """Values spread evenly over `centre` plus or minus `spread`."""

    stream: str
    shape: ir.Shape
    centre: float
    spread: float

    def load(self) -> NDArray[np.float32]:
        noise = blake3(self.stream.encode()).digest(2 * math.prod(self.shape))
        unit = np.frombuffer(noise, "<i2").astype(np.float32).reshape(self.shape) / 2**15
        return np.asarray(unit * np.float32(self.spread) + np.float32(self.centre), np.float32)


def weights(graph: ir.Graph, seed: int) -> dict[str, Seeded]:
    """Every tensor that the graph names, sized so that activations stay near 1."""
    operations = list(graph.operations())
    gains = {node.operands[1] for node in operations if isinstance(node, ir.LayerNorm)}
    matrices = {node.operands[1] for node in operations if isinstance(node, ir.Gemm)}
    return {
        tensor.name: Seeded(
            f"weights {seed} {tensor.name}",
            tensor.shape,
            centre=float(node.name in gains),
            spread=math.sqrt(3 / node.shape[-1]) if node.name in matrices else 0.25,
        )
        for node in operations
        if isinstance(node, ir.Parameter)
        for source in node.sources
        for tensor in source
    }


def inputs(graph: ir.Graph, seed: int) -> dict[str, NDArray[np.float32]]:
    """A value in -1..1 for every input of the graph."""
    return {
        node.name: Seeded(f"inputs {seed} {node.name}", node.shape, 0, 1).load()
        for node in graph.nodes
        if isinstance(node, ir.Input)
    }
