"""Seeded weights and inputs for a graph, each suited to what the graph does with it."""

import math
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import final_uses, uses
from ipubuild.ipu.models.checkpoints.seeded import Seeded
from ipubuild.ipu.package import steps


def weights(graph: ir.Graph, seed: int) -> dict[str, Seeded]:
    """Every tensor that the graph names, sized so that activations stay near 1."""
    purposes = {(use.operand, use.purpose) for use in uses(graph)}

    def spread(node: ir.Parameter) -> float:
        if (node.name, "matrix") in purposes:
            return math.sqrt(3 / math.prod(node.shape[1:]))
        return math.sqrt(3 / node.shape[-2]) if (node.name, "transposed matrix") in purposes else 0.25

    made = {}
    for node in graph.operations():
        if isinstance(node, ir.Parameter):
            centre = float((node.name, "gain") in purposes)
            for tensor in chain.from_iterable(node.sources):
                stream = f"weights {seed} {tensor.name}"
                made[tensor.name] = Seeded(stream, tensor.shape, centre, spread(node))
    return made


def inputs(graph: ir.Graph, seed: int) -> dict[str, NDArray[Any]]:
    """Floats are in -1..1. Integers are rows of the tables that they index, or else 0 and 1."""
    used, shapes = final_uses(graph), {node.name: node.shape for node in graph.operations()}
    for step in graph.host:
        for origin in steps.origins(graph.host, step.name) if step.name in used else ():
            used[origin] = [*used.get(origin, ()), *used[step.name]]

    def values(node: ir.Input) -> NDArray[Any]:
        noise = Seeded(f"inputs {seed} {node.name}", node.shape, 0, 1).load()
        tables = [use.reader.operands[0] for use in used[node.name] if use.purpose == "index"]
        count = min((shapes[name][0] for name in tables if name in shapes), default=2)
        return ((noise.astype(float) + 1) / 2 * count).astype(np.int64) if node.integer else noise

    return {node.name: values(node) for node in graph.given()}
