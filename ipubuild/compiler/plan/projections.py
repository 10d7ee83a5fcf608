"""Finds the products whose last columns only attention reads, as its values."""

from attrs import frozen

from ipubuild.compiler.graph import ir


@frozen
class Projection:
    """`values` is the columns from `start` on of `product`, or of `add`, which adds a vector to that."""

    product: ir.Apply
    add: ir.Apply | None
    values: str
    start: int

    @property
    def last(self) -> ir.Apply:
        return self.add or self.product


def find(source: ir.Graph) -> list[Projection]:
    readers, nodes = readers_of(source), {node.name: node for node in source.operations()}

    def is_values(name: str) -> bool:
        (reader, *others) = readers.get(name) or [None]
        is_attention = reader is not None and not others and reader.op == "attention"
        return is_attention and reader is not None and reader.operands[2] == name

    def columns(node: ir.Apply | None) -> range:
        """Those that it takes, if it is a slice of the last axis."""
        if node is None or node.op != "slice" or node.attributes["axis"] not in (2, -1):
            return range(0)
        return range(*(node.attributes[key] for key in ("start", "stop", "step")))

    found = []
    for node in nodes.values():
        if not (isinstance(node, ir.Apply) and node.op in ("gemm", "matmul") and len(node.shape) == 3):
            continue
        (reader, *others), width = readers.get(node.name) or [None], node.shape[-1]
        is_add = reader and not others and reader.op == "add" and reader.operands[0] == node.name
        add = reader if reader and is_add and reader.shape == node.shape else None
        last = (add or node).name
        if is_values(last):
            found.append(Projection(node, add, last, 0))
        slices = sorted(readers.get(last, []), key=lambda each: columns(each).start)
        if len(slices) > 1 and all(map(columns, slices)) and slices[-1] and is_values(slices[-1].name):
            start = columns(slices[-1]).start
            is_apart = start % 16 == 0 and all(max(columns(each)) < start for each in slices[:-1])
            if is_apart and columns(slices[-1]) == range(start, width):
                found.append(Projection(node, add, slices[-1].name, start))
    return found


def readers_of(source: ir.Graph) -> dict[str, list[ir.Apply | None]]:
    """For each value, an entry for each time that it is read. None is a Repeat, or the host."""
    loops = [node for node in source.nodes if isinstance(node, ir.Repeat)]
    shared = [*source.results().values(), *(name for loop in loops for name in loop.invariant)]
    shared += [name for loop in loops for each in loop.carried for name in (each.initial, each.yielded)]
    readers: dict[str, list[ir.Apply | None]] = {name: [None] for name in shared}
    for node in source.operations():
        if isinstance(node, ir.Apply):
            for name in node.operands:
                readers.setdefault(name, []).append(node)
    return readers
