"""Finds the values that can be centred, and the biases that would take their means and give them back."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import operator_of, weights
from ipubuild.ipu.compiler.ops._base import Elementwise


@frozen
class Bias:
    """The operand `index` of `node`: a weight that is added to its result."""

    node: str
    index: int


@frozen
class Centrable:
    """How to centre one value, which has a mean of `width` channels in each of `count` iterations.

    The mean is taken from the bias `source`, from the column `start` on. With no source, the device subtracts
    it. `products` and `residuals` read the value, and each has a bias that makes up for the mean.
    """

    width: int
    count: int
    source: Bias | None
    start: int
    products: dict[str, Bias]
    residuals: tuple[Bias, ...]


def centrable(graph: ir.Graph) -> dict[str, Centrable]:
    """By name, the left operands of FP8 products that can be centred with no further pass over them."""
    flow, counts = _Dataflow(graph), graph.counts()
    found = {name: flow.centrable(name, counts.get(name, 1)) for name in flow.nodes}
    return {name: each for name, each in found.items() if each}


class _Dataflow:
    """Finds the biases around a value."""

    def __init__(self, graph: ir.Graph) -> None:
        self._shapes, self._weights = graph.shapes(), weights(graph)
        # What the device computes.
        self.nodes = {node.name: node for node in graph.applications() if node.name not in self._weights}
        # What leaves its region must keep its value, so it counts as having no reader that could make up.
        self._readers = {name: [*filter(None, each)] for name, each in graph.readers().items() if all(each)}

    def centrable(self, name: str, count: int) -> Centrable | None:
        node, readers = self.nodes[name], self._readers.get(name, [])
        products = {each.name: bias for each in readers if (bias := self._after_product(each))}
        residuals = [bias for each in readers if (bias := self._beside_residual(each, name))]
        in_fp8 = any(operator_of(self.nodes[each]).scaled() for each in products)
        if not in_fp8 or len(products) + len(residuals) < len(readers):
            return None
        source, start = self._of_values(node) if node.op == "attention" else (self._bias(name), 0)
        if source is None and not isinstance(operator_of(node), Elementwise):
            return None
        return Centrable(node.shape[-1], count, source, start, products, tuple(residuals))

    def _bias(self, name: str) -> Bias | None:
        if (node := self.nodes.get(name)) is None:
            return None
        for index in {"layernorm": [2], "add": [1, 0]}.get(node.op, []):
            operand = node.operands[index]
            if operand in self._weights and self._shapes[operand][-1] == node.shape[-1]:
                return Bias(name, index)
        return None

    def _only_reader(self, name: str) -> ir.Apply | None:
        readers = self._readers.get(name, [])
        return readers[0] if len(readers) == 1 else None

    def _after_product(self, node: ir.Apply) -> Bias | None:
        if node.op not in ("gemm", "matmul") or node.operands[1] not in self._weights:
            return None
        reader = self._only_reader(node.name)
        if len(self._shapes[node.operands[1]]) != 2 or not reader or reader.op != "add":
            return None
        return self._bias(reader.name)

    def _beside_residual(self, node: ir.Apply, name: str) -> Bias | None:
        others = [each for each in node.operands if each != name]
        if node.op != "add" or not others or not self._only_reader(others[0]):
            return None
        return self._bias(others[0]) if self._shapes[others[0]][-1] == self._shapes[name][-1] else None

    def _of_values(self, attention: ir.Apply) -> tuple[Bias | None, int]:
        """V's bias, and its first column there. It reaches the result if every query sees a key."""
        values = self.nodes.get(attention.operands[2])
        has_masks = len(attention.operands) > 3
        if has_masks or not values or values.shape[-1] != attention.shape[-1]:
            return None, 0
        if not self._only_reader(values.name):
            return None, 0
        if not (columns := _columns(values)):
            return self._bias(values.name), 0
        others = [_columns(each) for each in self._readers.get(values.operands[0], []) if each is not values]
        is_apart = all(each and {*each}.isdisjoint(columns) for each in others)
        if values.operands[0] in self._readers and is_apart:
            return self._bias(values.operands[0]), columns.start
        return None, 0


def _columns(node: ir.Apply) -> range | None:
    """Those that it takes, if it is a plain slice of the last axis."""
    taken: Any = operator_of(node)
    is_plain = node.op == "slice" and taken.step == 1 and taken.axis in (-1, len(node.shape) - 1)
    return range(taken.start, taken.stop) if is_plain else None
