"""A graph as text."""

from collections.abc import Callable

from attrs import asdict
from blake3 import blake3

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.centring import uncentred
from ipubuild.ipu.compiler.graph.inputs import operator_of

Shown = Callable[[ir.Apply, str], bool]  # Whether to print an attribute.


def dump(graph: ir.Graph, shown: Shown = lambda node, attribute: True) -> str:
    """As its author wrote it. A search's checkpoint holds this, and so outlives a calibration."""
    return listing(uncentred(graph), shown)


def listing(graph: ir.Graph, shown: Shown = lambda node, attribute: True) -> str:
    lines = [f"host {step}" for step in graph.host]
    for node in graph.nodes:
        if not isinstance(node, ir.Repeat):
            lines.append(_operation(node, shown))
            continue
        lines.append(f"repeat {node.name} x{node.count}")
        for each in node.carried:
            lines.append(f"    carried {each.name}: {list(each.shape)} = {each.initial}, then {each.yielded}")
        lines += [f"    invariant {name}" for name in node.invariant]
        lines += [f"    input {each.name}: {list(each.shape)} = {_arrays(each)}" for each in node.inputs]
        lines += [f"    iterated {_operation(parameter, shown)}" for parameter in node.iterated]
        lines += [f"    {_operation(operation, shown)}" for operation in node.body]
        lines += [f"    return {_arrays(each)} = {each.name}" for each in node.outputs]
    outputs = [*graph.outputs, *(f"{name}={value}" for name, value in graph.renamed)]
    lines += [f"return {', '.join(outputs)}", *(f"host {step}" for step in graph.ending.steps)]
    return "\n".join([*lines, *(f"output {name}={value}" for name, value in graph.ending.outputs)])


def _arrays(stream: ir.Stream) -> str:
    return ", ".join(name or "-" for name in stream.arrays)


def _operation(node: ir.Operation, shown: Shown) -> str:
    kind = type(node).__name__.lower()
    if isinstance(node, ir.Parameter):
        details = [tensor.name for tensor in node.sources[0]] + ["..."] * (len(node.sources) > 1)
    elif isinstance(node, ir.Apply):
        kind, attributes = node.op, asdict(operator_of(node), recurse=False)
        details = [f"{name}={value}" for name, value in attributes.items() if shown(node, name)]
        if isinstance(node, ir.Folded):
            kind = f"folded {kind}"
        if isinstance(node, ir.Columns):
            kind = f"transposed {kind}" if node.is_transposed else kind
            details.append(f"columns {node.start}:{node.start + node.shape[-1]} of {node.product}")
    else:
        details = ["integer"] * node.integer
        details += [f"#{blake3(node.data).hexdigest(8)}"] if isinstance(node, ir.Constant) else []
    return f"{node.name}: {list(node.shape)} = {kind}({', '.join([*node.operands, *details])})"
