"""Joins the add of a vector to the GELU that is its only reader. The two have a measured kernel together."""

from attrs import evolve

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.plan.choices import Choices


def join(graph: ir.Graph, choices: Choices) -> ir.Graph:
    """The result has the GELU's name."""
    readers, shapes = graph.only_readers(), graph.shapes()
    changes: dict[str, list[ir.Apply]] = {}
    for add in graph.applications():
        gelu = readers.get(add.name)
        if not gelu or (add.op, gelu.op) != ("add", "gelu") or isinstance(add, ir.Folded):
            continue
        x, y = (shapes[name] for name in add.operands)
        if x == add.shape and y[-1] == x[-1] and {*y[:-1]} <= {1} and choices.fuses(add.name):
            changes |= {add.name: [], gelu.name: [evolve(gelu, op="bias_gelu", operands=add.operands)]}
    return graph.replaced(changes)
