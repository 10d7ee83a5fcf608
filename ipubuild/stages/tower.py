"""The graph stage of a checkpoint, whose configuration picks the builder."""

from typing import Any

from ipubuild.compiler.graph.ir import Graph
from ipubuild.engine.declare.results import note
from ipubuild.models.architectures import siglip, vit
from ipubuild.stages import graph

_BUILDERS = {"siglip": siglip.graph, "vit": vit.graph}


def build(architecture: str, sizes: dict[str, Any], batch: int, shapes: graph.Shapes, rule: str) -> Graph:
    built = graph.build(_BUILDERS[architecture], sizes | {"batch": batch}, shapes, rule)
    if unused := shapes.keys() - {tensor.name for tensor in graph.tensors(built)}:
        note(f"the config leaves {len(unused)} of the tower's tensors unused, such as {min(unused)}")
    return built
