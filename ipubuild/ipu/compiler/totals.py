"""The least memory that any plan of a graph takes, from its shapes alone.

A refusal rests on these figures, so each leaves out whatever a planner might avoid storing.
"""

import math
from itertools import accumulate

from attrs import define, frozen

from ipubuild.ipu.chip.formats import BYTES
from ipubuild.ipu.compiler.graph import inputs, ir
from ipubuild.ipu.compiler.ops._base import Elementwise


@frozen
class Totals:
    """Each field has bytes by name. `activations` has those that exist together at the fullest moment.

    `tables` has the embedding tables, which the host holds. State counts as activations that always exist.
    """

    weights: dict[str, int]
    activations: dict[str, int]
    tables: dict[str, int]

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())

    @property
    def activation_bytes(self) -> int:
        return sum(self.activations.values())


def totals(graph: ir.Graph, precision: str) -> Totals:
    static = inputs.weights(graph)
    needed = _on_device(graph, static)
    sizes = {node.name: math.prod(node.shape) for node in graph.operations()}
    lookups = [use for use in inputs.uses(graph) if use.reader.name in needed - static]
    tables = {use.operand: sizes[use.operand] * BYTES["fp16"] for use in lookups if _is_table(use, static)}
    activations = _Lives(graph, needed - static).fullest() | state(graph)
    return Totals(_weights(graph, precision, static, needed), activations, tables)


def state(graph: ir.Graph) -> dict[str, int]:
    """The bytes that each window keeps between runs."""
    counts = graph.counts()
    windows = (node for node in graph.applications() if node.op == "window")
    return {node.name: math.prod(node.shape) * counts.get(node.name, 1) * BYTES["fp16"] for node in windows}


def _is_table(use: inputs.Use, static: set[str]) -> bool:
    return use.purpose == "table" and use.operand in static


def _on_device(graph: ir.Graph, static: set[str]) -> set[str]:
    """The values that an output depends on, other than through a lookup that the host makes."""
    found = {*graph.results().values()}
    found |= {
        name for loop in graph.loops() for each in loop.carried for name in (each.initial, each.yielded)
    }
    for use in reversed(list(inputs.uses(graph))):
        if use.reader.name in found and (use.reader.name in static or use.purpose not in ("table", "index")):
            found.add(use.operand)
    return found


def _weights(graph: ir.Graph, precision: str, static: set[str], needed: set[str]) -> dict[str, int]:
    """Counts each number once, whether it is stored before work on weights is folded or after.

    To that end, such work takes over from its operands only as many numbers as its result has room for.
    """
    numbers: dict[str, int] = {}
    iterations: dict[str, int] = {}
    for node in graph.operations():
        if node.name not in static or node.name not in needed:
            continue
        own = len(node.sources) if isinstance(node, ir.Parameter) else 1
        iterations[node.name] = max([own, *(iterations[name] for name in node.operands)])
        size = math.prod(node.shape)
        room = size * iterations[node.name] if size > 1 else 0  # A single number may be a kernel's argument.
        numbers[node.name] = 0 if node.operands else room
        for name in node.operands:
            taken = min(numbers[name], room - numbers[node.name])
            numbers[name] -= taken
            numbers[node.name] += taken
    running = [node for node in graph.applications() if node.name in needed and node.name not in static]
    read = {name for node in running for name in node.operands}
    in_fp8 = _read_by_products(graph) if precision == "fp8" else set()
    return {
        name: count * BYTES["fp8" if name in in_fp8 else "fp16"]
        for name, count in numbers.items()
        if count and name in read
    }


def _read_by_products(graph: ir.Graph) -> set[str]:
    """The values that reach a product which may run in FP8, as they are or rearranged."""
    found: set[str] = set()
    for node in reversed(graph.applications()):
        operator = inputs.operator_of(node)
        if operator.scaled() or (operator.only_moves() and node.name in found):
            found.update(node.operands)
    return found


@define(eq=False)
class _Activation:
    """It exists after the steps from `first` up to `last`, which reads it."""

    name: str
    size: int
    first: int
    last: int = 0


class _Lives:
    """Follows the inputs, and the results of products and reductions, to their last readers.

    Other work may be a view, or be fused. Its result therefore only prolongs the life of one operand that
    is no larger, as one of the two exists at any time. A slice prolongs nothing.
    """

    def __init__(self, graph: ir.Graph, needed: set[str]) -> None:
        self._needed, self._now = needed, 0
        self._all: list[_Activation] = []
        self._behind: dict[str, _Activation] = {}
        for node in graph.nodes:
            if isinstance(node, ir.Repeat):
                self._repeat(node)
            else:
                self._operation(node)
        self._step(list(graph.results().values()))

    def fullest(self) -> dict[str, int]:
        changes = [0] * (self._now + 1)
        for each in self._all:
            changes[each.first] += each.size
            changes[max(each.first, each.last)] -= each.size
        held = list(accumulate(changes))
        moment = held.index(max(held))
        return {
            each.name: each.size * BYTES["fp16"] for each in self._all if each.first <= moment < each.last
        }

    def _step(self, read: list[str]) -> None:
        self._now += 1
        for name in self._behind.keys() & read:
            self._behind[name].last = self._now

    def _make(self, name: str, shape: ir.Shape) -> None:
        self._behind[name] = _Activation(name, math.prod(shape), self._now)
        self._all.append(self._behind[name])

    def _operation(self, node: ir.Operation) -> None:
        if node.name not in self._needed:
            return
        if not isinstance(node, ir.Apply):
            self._make(node.name, node.shape)
            return
        operator, size = inputs.operator_of(node), math.prod(node.shape)
        self._step([] if operator.only_moves() else [*node.operands])
        operands = [self._behind[name] for name in node.operands if name in self._behind]
        kept = [each for each in operands if each.size <= size]
        may_vanish = operator.only_moves() or isinstance(operator, Elementwise)
        if operator.multiplies or not (kept or may_vanish):
            self._make(node.name, node.shape)
        elif kept:
            self._behind[node.name] = max(kept, key=lambda each: (each.size, -each.first))

    def _repeat(self, loop: ir.Repeat) -> None:
        """A variable is counted apart from what it yields, which may come to share its storage."""
        self._step([each.initial for each in loop.carried])
        for each in loop.carried:
            self._make(each.name, each.shape)
        for node in loop.body:
            self._operation(node)
        self._step([each.yielded for each in loop.carried])
        for each in loop.carried:
            self._make(each.name, each.shape)
