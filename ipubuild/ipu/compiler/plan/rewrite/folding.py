"""Takes the operators that read only weights off the device, to be computed as the weights are packed."""

import math

from attrs import astuple

from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import inputs, ir
from ipubuild.ipu.compiler.plan.choices import Choices
from ipubuild.ipu.compiler.plan.recipe import Path


def fold(graph: ir.Graph, choices: Choices) -> ir.Graph:
    """An operator whose work the recipe names stays on the device, and so does all that reads it."""
    weights = {node.name for node in graph.operations() if isinstance(node, ir.Parameter | ir.Constant)}
    folded: dict[str, list[ir.Folded]] = {}
    for node in graph.applications():
        if weights.issuperset(node.operands) and ops.operator_class(node.op).folds:
            is_named = choices.names_plan(node.name) or choices.names_site(node.name)
            is_named |= choices.is_open(node.name)
            if choices.rewrite(_path(node), node.name, True, is_named):
                weights.add(node.name)
                folded[node.name] = [ir.Folded(*astuple(node, recurse=False))]
    return graph.replaced(folded)


def undoing_growth(graph: ir.Graph) -> dict[Path, bool]:
    """The entries that keep an operator on the device if its result is larger than its operands."""
    sizes, weights = {name: math.prod(shape) for name, shape in graph.shapes().items()}, inputs.weights(graph)
    return {
        _path(node): False
        for node in graph.applications()
        if node.name in weights and sizes[node.name] > sum(sizes[name] for name in node.operands)
    }


def _path(node: ir.Apply) -> Path:
    return "plans", node.name, "folded"
