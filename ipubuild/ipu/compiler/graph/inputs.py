"""What a graph's values are used for, and so what it needs: each kind of input, and scales."""

from collections.abc import Iterator
from typing import NamedTuple

from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir, precision
from ipubuild.ipu.compiler.ops._base import Operator
from ipubuild.ipu.package import host


class Use(NamedTuple):
    reader: ir.Apply
    operand: str
    purpose: str


def operator_of(node: ir.Apply) -> Operator:
    return ops.operator(node.op, node.attributes)


def uses(graph: ir.Graph) -> Iterator[Use]:
    for node in graph.applications():
        purposes = [*operator_of(node).purposes, *["value"] * len(node.operands)]
        yield from (Use(node, *pair) for pair in zip(node.operands, purposes, strict=False))


def final_uses(graph: ir.Graph) -> dict[str, list[Use]]:
    """For each value, its uses by operators that do more than move it, through any that only do."""
    found: dict[str, list[Use]] = {node.name: [] for node in graph.operations()}
    for use in reversed(list(uses(graph))):
        further = found[use.reader.name] if operator_of(use.reader).only_moves() else [use]
        known = found.setdefault(use.operand, [])
        known += [each for each in further if each not in known]
    for stream, arrays in graph.streamed().items():
        for name in arrays:
            found[name] += found.get(stream, [])
    return found


def integers(graph: ir.Graph) -> set[str]:
    """The integer inputs and constants, and their views. Any other operator takes them as numbers."""
    found: set[str] = set()
    for node in graph.operations():
        if isinstance(node, ir.Apply):
            if found.issuperset(node.operands) and operator_of(node).only_moves():
                found.add(node.name)
        elif not isinstance(node, ir.Parameter) and node.integer:
            found.add(node.name)
    return found


def weights(graph: ir.Graph) -> set[str]:
    """The parameters and constants, and what can be computed from them before it reaches the device."""
    found = {node.name for node in graph.operations() if isinstance(node, ir.Parameter | ir.Constant)}
    for node in graph.applications():
        if found.issuperset(node.operands) and ops.operator_class(node.op).folds:
            found.add(node.name)
    return found


def scaled(graph: ir.Graph) -> list[str]:
    """The products that may run in FP8, and so need a scale."""
    return [node.name + suffix for node in graph.applications() for suffix in operator_of(node).scaled()]


def described(graph: ir.Graph, *, computed: bool = False) -> tuple[host.Input, ...]:
    """In order of name: those that the user gives, and with `computed` also those that the host works out."""
    used, in_fp32, chosen = final_uses(graph), precision.needed(graph).stored, precision.chosen_from(graph)

    def one(node: ir.Input) -> host.Input:
        if node.integer:
            return host.Input(node.name, node.shape, "integer", node.type)
        if node.name in in_fp32:
            return host.Input(node.name, node.shape, "float", "float32", takes_nan=node.name in chosen)
        is_mask = {use.purpose for use in used[node.name]} == {"mask"}
        return host.Input(node.name, node.shape, "mask" if is_mask else "float")

    every = [node for node in graph.nodes if isinstance(node, ir.Input)]
    return tuple(map(one, sorted(every if computed else graph.given(), key=lambda node: node.name)))
