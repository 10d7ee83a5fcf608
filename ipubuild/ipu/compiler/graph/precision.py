"""Decides which of a graph's values need FP32. It goes by what each operator can do, and by no pattern.

Products work in FP16, so their results are rounded already, and what is steadily made of them stays in FP16.
Everything else is in FP32: from where a value may leave FP16's range until it is back, from a product up to
an operator that may magnify its rounding, and from an input up to the first product.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.ops._base import Elementwise, Numerics, Purpose

Edges = Mapping[str, Collection[str]]
_TAME = 2**-8, 2**8  # Constants of such sizes leave a usual value most of its digits and its range in FP16.


@frozen
class Fp32:
    """The values that are `stored` in FP32, and the operators that read their `weights` in it."""

    stored: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()


def chosen_from(graph: ir.Graph) -> set[str]:
    """The values in which the graph may look for a NaN, or leave one out."""
    flow = _Flow(graph)
    choices = {node.name for node in graph.applications() if node.op in ("select", "equal")}
    return _reached(choices, flow.operands, ends=flow.having("fp16"))


def needed(graph: ir.Graph) -> Fp32:
    """A lookup counts as a product, unless FP32 is needed before the next product or norm."""
    flow = _Flow(graph)
    only_fp16 = flow.having("fp16")
    found, resets = _needed(graph, flow, only_fp16), only_fp16 | flow.having("bounded")
    wide = (found.stored | found.weights) - resets
    exact = flow.lookups & _reached(flow.for_ending | wide, flow.operands, ends=resets)
    return _needed(graph, flow, only_fp16 - exact) if exact else found


def _needed(graph: ir.Graph, flow: "_Flow", only_fp16: set[str]) -> Fp32:
    outputs, resets = {*graph.results().values()}, only_fp16 | flow.having("bounded")
    # Operators on values that no product has rounded yet lose nothing either.
    unrounded = flow.live - _reached(only_fp16, flow.readers)
    exacting = flow.having("sensitive") | flow.differences() | (unrounded - flow.moves - flow.activations)
    wanted = flow.read_by(exacting) | {*flow.addends.values()} | (outputs & (unrounded | flow.weights))
    precise = _reached(wanted | flow.for_ending, flow.operands, ends=resets)

    growing = flow.having("growing", "sensitive") - flow.scalings()
    large = _reached(growing | _extreme_constants(graph), flow.readers, barred=resets)
    # An input may be a mask of any size, unless it steadily leads to a product or a norm.
    tame = _through(flow.read_by(resets), flow.operands, flow.having("steady") | flow.moves)
    floats = {node.name for node in graph.nodes if isinstance(node, ir.Input) and not node.integer}
    large |= _reached(floats, flow.readers, barred=resets | tame)

    usable = flow.read_by(flow.live - only_fp16 - flow.moves) | outputs | {*flow.addends.values()}
    usable |= flow.computed_masks()
    stored = (precise | large) & _through(usable, flow.operands, flow.moves) - only_fp16
    stored |= floats - flow.read_by(flow.live) - outputs  # An input that nothing reads may hold anything.
    weights = (precise | large | exacting) - only_fp16 - flow.moves | stored | flow.addends.keys()
    return Fp32(frozenset(stored), frozenset(weights))


class _Flow:
    """What is `live` depends on an input. A loop's variable or input is a move of all that it stands for.

    `activations` round no worse for an operand in FP16. `addends` has each attention's mask in FP32.
    The host ranks the values `for_ending`, or makes integers of them.
    """

    def __init__(self, graph: ir.Graph) -> None:
        nodes = {node.name: node for node in graph.applications()}
        operators = {name: ops.operator(node.op, node.attributes) for name, node in nodes.items()}
        carried = {each.name: (each.initial, each.yielded) for loop in graph.loops() for each in loop.carried}
        variables: dict[str, Collection[str]] = {**carried, **graph.streamed()}
        self._ops = {name: node.op for name, node in nodes.items()}
        self._numerics: dict[str, Numerics] = {name: each.numerics for name, each in operators.items()}
        self.operands: Edges = {name: node.operands for name, node in nodes.items()} | variables
        self.readers: dict[str, set[str]] = defaultdict(set)
        for name, operands in self.operands.items():
            for operand in operands:
                self.readers[operand].add(name)
        inputs = {node.name for node in graph.nodes if isinstance(node, ir.Input)}
        self.live = _reached(inputs, self.readers)
        self.weights = graph.shapes().keys() - self.live
        self.moves = (
            {name for name, each in operators.items() if each.only_moves()} | variables.keys() | inputs
        )
        self.activations = {
            name
            for name, each in operators.items()
            if isinstance(each, Elementwise) and len(nodes[name].operands) == 1
            if each.numerics in ("steady", "bounded")
        }

        def operands_for(purpose: Purpose) -> dict[str, str]:
            return {
                name: nodes[name].operands[each.purposes.index(purpose)]
                for name, each in operators.items()
                if purpose in each.purposes
            }

        self.addends, self._masks = operands_for("addend"), operands_for("mask")
        self.lookups = operands_for("table").keys() & self.live
        read_last = {operand for step in graph.ending.steps for operand in step.operands}
        self.for_ending = {value for name, value in graph.results().items() if name in read_last}

    def having(self, *numerics: Numerics) -> set[str]:
        return {name for name, own in self._numerics.items() if own in numerics} & self.live

    def read_by(self, readers: Iterable[str]) -> set[str]:
        return {operand for name in readers for operand in self.operands.get(name, ())}

    def computed_masks(self) -> set[str]:
        """The host brings an input's mask into FP16's range. Attention does that for these."""
        masks = self._masks.values()
        return {
            name for name in masks if _through({name}, self.operands, self.moves) & self.live - self.moves
        }

    def differences(self) -> set[str]:
        """Those of two values that are no weights. They may cancel, and leave little but their rounding."""
        return {
            name for name, op in self._ops.items() if op == "subtract" and self.live >= {*self.operands[name]}
        }

    def scalings(self) -> set[str]:
        """Multiples by a weight that are only added to something, as a branch is to a residual stream."""
        return {
            name
            for name, op in self._ops.items()
            if op == "multiply" and not self.weights.isdisjoint(self.operands[name])
            if {self._ops.get(reader) for reader in self.readers[name]} == {"add"}
        }


def _extreme_constants(graph: ir.Graph) -> set[str]:
    constants = (node for node in graph.operations() if isinstance(node, ir.Constant))
    largest = {node.name: np.abs(np.frombuffer(node.data, "<f8")).max() for node in constants}
    return {name for name, size in largest.items() if size and not _TAME[0] <= size <= _TAME[1]}


def _reached(
    starts: set[str], edges: Edges, ends: Collection[str] = (), barred: Collection[str] = ()
) -> set[str]:
    """It enters `ends` and goes no further, and does not enter what is `barred`."""
    found: set[str] = set()
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) not in found and name not in barred:
            found.add(name)
            waiting += () if name in ends else edges.get(name, ())
    return found


def _through(starts: set[str], edges: Edges, moves: set[str]) -> set[str]:
    return _reached(starts, {name: each for name, each in edges.items() if name in moves})
