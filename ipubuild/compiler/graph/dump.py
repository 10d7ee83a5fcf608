"""A graph as text."""

from attrs import asdict

from ipubuild.compiler.graph import ir


def dump(graph: ir.Graph) -> str:
    lines = []
    for node in graph.nodes:
        if not isinstance(node, ir.Repeat):
            lines.append(_operation(node))
            continue
        lines.append(f"repeat {node.name} x{node.count}")
        lines += [
            f"    carried {c.name}: {list(c.shape)} = {c.initial}, then {c.yielded}" for c in node.carried
        ]
        lines += [f"    invariant {name}" for name in node.invariant]
        lines += [f"    iterated {_operation(parameter)}" for parameter in node.iterated]
        lines += [f"    {_operation(operation)}" for operation in node.body]
    return "\n".join([*lines, f"return {', '.join(graph.outputs)}"])


def _operation(node: ir.Operation) -> str:
    if isinstance(node, ir.Parameter):
        details = [tensor.name for tensor in node.sources[0]] + ["..."] * (len(node.sources) > 1)
    else:
        details = [f"{name}={value}" for name, value in list(asdict(node, recurse=False).items())[3:]]
    arguments = ", ".join([*node.operands, *details])
    return f"{node.name}: {list(node.shape)} = {type(node).__name__.lower()}({arguments})"
