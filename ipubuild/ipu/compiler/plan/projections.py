"""Finds the products whose last columns only attention reads, as its values."""

from attrs import frozen

from ipubuild.ipu.compiler.graph import ir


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
    readers, shapes = source.readers(), {node.name: node.shape for node in source.operations()}

    def only_reader(name: str, op: str, position: int) -> ir.Apply | None:
        reader, *others = readers.get(name) or [None]
        if reader and not others and reader.op == op and reader.operands[position] == name:
            return reader
        return None

    def projection(product: ir.Apply) -> Projection | None:
        add, width = only_reader(product.name, "add", 0), product.shape[-1]
        if add and (add.shape != product.shape or shapes.get(add.operands[1]) not in _vectors(width)):
            return None
        last = (add or product).name
        if only_reader(last, "attention", 2):
            return Projection(product, add, last, 0)
        *others, values = sorted(readers.get(last) or [None], key=lambda each: _columns(each).start)
        start = _columns(values).start
        if not values or not others or start % 16 or _columns(values) != range(start, width):
            return None
        is_apart = all(max(_columns(each), default=start) < start for each in others)
        if is_apart and only_reader(values.name, "attention", 2):
            return Projection(product, add, values.name, start)
        return None

    nodes = [node for node in source.applications() if node.op in ("gemm", "matmul")]
    products = [node for node in nodes if len(node.shape) == 3 and len(shapes.get(node.operands[1], ())) == 2]
    return [*filter(None, map(projection, products))]


def _vectors(width: int) -> list[ir.Shape]:
    return [(width,), (1, width), (1, 1, width)]


def _columns(node: ir.Apply | None) -> range:
    """Those that it takes, if it is a slice of the last of three axes."""
    if node is None or node.op != "slice" or node.attributes["axis"] not in (2, -1):
        return range(0)
    return range(*(node.attributes[key] for key in ("start", "stop", "step")))
