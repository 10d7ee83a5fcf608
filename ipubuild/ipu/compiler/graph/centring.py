"""Rewrites a graph so that its FP8 products read operands less their means. Its results stay the same.

x W + b becomes (x - mean) W + (b + mean W). The new nodes read only weights, and so are folded, but for one
`subtract` where no bias can take the mean from the operand. That takes over the name of the operator that it
follows, so that their kernel has the same name in recipes whether or not it is centred.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import Any

from attrs import evolve

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.biases import Bias, Centrable, centrable
from ipubuild.ipu.compiler.graph.verify import shape_of, verify

_MARK = "~centred"  # A new node's name has this, after the name of the value that it may stand in for.
_WHOLE = "~uncentred"  # An operator's name ends in this if a `subtract` has taken it over.


def mean(name: str, iteration: int, width: int) -> ir.Tensor:
    return ir.Tensor(f"{name} in iteration {iteration}", (width,), is_mean=True)


def centred(graph: ir.Graph, names: Collection[str]) -> ir.Graph:
    """`names` are among its `centrable` values."""
    rewrite = _Rewrite(graph, {name: each for name, each in centrable(graph).items() if name in names})
    means: list[ir.Parameter] = []
    nodes: list[ir.Operation | ir.Repeat] = []
    for node in graph.nodes:
        if isinstance(node, ir.Repeat):
            body = tuple(each for operation in node.body for each in rewrite.of(operation))
            nodes.append(evolve(node, iterated=(*node.iterated, *rewrite.means(*node.body)), body=body))
        else:
            means += rewrite.means(node)
            nodes += rewrite.of(node)
    verify(result := evolve(graph, nodes=(*means, *nodes)))
    return result


def uncentred(graph: ir.Graph) -> ir.Graph:
    """The graph that `centred` was given."""

    def restored(nodes: tuple[Any, ...]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ir.Repeat):
                yield evolve(node, iterated=tuple(restored(node.iterated)), body=tuple(restored(node.body)))
            elif _MARK not in node.name and _mean_of(node.name) not in node.operands:
                operands = tuple(name.partition(_MARK)[0] for name in node.operands)
                yield evolve(node, name=node.name.removesuffix(_WHOLE), operands=operands)

    return evolve(graph, nodes=tuple(restored(graph.nodes)))


class _Rewrite:
    def __init__(self, graph: ir.Graph, values: Mapping[str, Centrable]) -> None:
        self._values = values
        self._nodes = {node.name: node for node in graph.operations()}
        for name, value in values.items():
            sources = tuple((mean(name, iteration, value.width),) for iteration in range(value.count))
            self._nodes[_mean_of(name)] = ir.Parameter(_mean_of(name), (value.width,), (), sources)
        self._written: list[ir.Operation] = []

    def means(self, *nodes: ir.Operation) -> list[ir.Parameter]:
        found = (self._nodes.get(_mean_of(node.name)) for node in nodes)
        return [each for each in found if isinstance(each, ir.Parameter)]

    def of(self, node: ir.Operation) -> list[ir.Operation]:
        """The nodes that take its place."""
        self._written = []
        operands = (self._corrected(Bias(node.name, index), name) for index, name in enumerate(node.operands))
        node = evolve(node, operands=tuple(operands))
        if node.name not in self._values or self._values[node.name].source:
            return [*self._written, node]
        whole = evolve(node, name=node.name + _WHOLE)
        less = ir.Apply(node.name, node.shape, (whole.name, _mean_of(node.name)), "subtract", {})
        return [*self._written, whole, less]

    def _corrected(self, bias: Bias, operand: str) -> str:
        for name, value in self._values.items():
            vector = _mean_of(name)
            for product in (product for product, after in value.products.items() if after == bias):
                operand = self._apply("add", operand, self._times_weight(vector, product))
            if bias in value.residuals:
                operand = self._apply("add", operand, vector)
            if bias == value.source:
                if rest := self._nodes[bias.node].shape[-1] - value.width:
                    vector = self._apply("pad", vector, widths=[[value.start, rest - value.start]])
                operand = self._apply("subtract", operand, vector)
        return operand

    def _times_weight(self, vector: str, product: str) -> str:
        node = self._nodes[product]
        assert isinstance(node, ir.Apply)
        row = self._apply("reshape", vector, to=[1, *self._nodes[vector].shape])
        row = self._apply(node.op, row, node.operands[1], fp16=True)
        return self._apply("reshape", row, to=[node.shape[-1]])

    def _apply(self, op: str, *operands: str, **attributes: Any) -> str:
        """Writes a node, and names it after its first operand."""
        stem = operands[0].partition(_MARK)[0] + _MARK
        names = (f"{stem}{number or ''}" for number in count())
        name = next(name for name in names if name not in self._nodes)
        shape = shape_of(name, op, attributes, [self._nodes[each].shape for each in operands])
        self._nodes[name] = ir.Apply(name, shape, operands, op, attributes)
        self._written.append(self._nodes[name])
        return name


def _mean_of(name: str) -> str:
    return f"{name}{_MARK}.mean"
