"""Values that depend only on parameters and constants. They are computed when the weights are packed."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ipubuild.ipu.compiler import folding, ops
from ipubuild.ipu.compiler.graph import ir


@frozen(eq=False)
class Static:
    """`nodes` has all that it is made from, and then itself.

    It rests in the home of `origin`. In the Repeat `loop`, it may differ in each of `count` iterations.
    """

    nodes: Mapping[str, ir.Operation]
    origin: str
    integer: bool = False
    loop: str = ""
    count: int = 1
    in_fp32: bool = False

    @property
    def node(self) -> ir.Operation:
        return [*self.nodes.values()][-1]

    def in_iteration(self, iteration: int) -> tuple[ir.Operation, ...]:
        return tuple(
            evolve(node, sources=(node.sources[iteration % len(node.sources)],))
            if isinstance(node, ir.Parameter)
            else node
            for node in self.nodes.values()
        )

    def known(self) -> folding.Array | None:
        """Its value, if that needs no checkpoint."""
        nodes = list(self.nodes.values())
        needs_tensors = any(isinstance(node, ir.Parameter) for node in nodes)
        no_tensors: dict[ir.Tensor, folding.Array] = {}
        return None if needs_tensors else folding.value(nodes, no_tensors.__getitem__)


def given(node: ir.Parameter | ir.Constant, origin: str, loop: str = "") -> Static:
    if isinstance(node, ir.Constant):
        return Static({node.name: node}, origin, node.integer)
    return Static({node.name: node}, origin, False, loop, len(node.sources))


def derived(name: str, op: str, attributes: dict[str, Any], operands: Sequence[Static]) -> Static:
    operator, nodes = ops.operator(op, attributes), [each.node for each in operands]
    shape = operator.shape(*(node.shape for node in nodes))
    node = ir.Apply(name, shape, tuple(node.name for node in nodes), op, attributes)
    return Static(
        {key: earlier for each in operands for key, earlier in each.nodes.items()} | {name: node},
        operands[0].origin,
        operator.only_moves() and all(each.integer for each in operands),
        max(each.loop for each in operands),
        max(each.count for each in operands),
    )
