"""Checks that a graph's names resolve and its shapes agree."""

import math

from ipubuild.compiler.graph import ir
from ipubuild.errors import BuildError, suggestion


def verify(graph: ir.Graph) -> None:
    scope: dict[str, ir.Shape] = {}
    taken: set[str] = set()

    def define(name: str, shape: ir.Shape, scope: dict[str, ir.Shape]) -> None:
        _require(name not in taken, name, "the name is used twice")
        _require(len(shape) > 0 and min(shape) > 0, name, f"the shape {list(shape)} is empty")
        taken.add(name)
        scope[name] = shape

    def check(node: ir.Operation, scope: dict[str, ir.Shape], iterations: int) -> None:
        shapes = [_find(operand, scope, node.name) for operand in node.operands]
        shown = ", ".join(str(list(shape)) for shape in shapes)
        kind = type(node).__name__
        _require(_agrees(node, shapes), node.name, f"{kind} cannot make {list(node.shape)} from {shown}")
        if isinstance(node, ir.Parameter):
            _require(len(node.sources) == iterations, node.name, f"it needs {iterations} sources")
            for source in node.sources:
                size = sum(_size(tensor) for tensor in source)
                _require(size == math.prod(node.shape), node.name, f"its tensors hold {size} values")
        define(node.name, node.shape, scope)

    for node in graph.nodes:
        if not isinstance(node, ir.Repeat):
            check(node, scope, 1)
            continue
        _require(node.count >= 1, node.name, "a Repeat runs at least once")
        define(node.name, (node.count,), {})
        inner = {name: _find(name, scope, node.name) for name in node.invariant}
        for carried in node.carried:
            define(carried.name, carried.shape, inner)
        for parameter in node.iterated:
            check(parameter, inner, node.count)
        for operation in node.body:
            _require(not isinstance(operation, ir.Input), operation.name, "an input cannot be in a Repeat")
            check(operation, inner, 1)
        for carried in node.carried:
            ends = {_find(carried.initial, scope, node.name), _find(carried.yielded, inner, node.name)}
            _require(ends == {carried.shape}, carried.name, "a carried value must keep its shape")
        scope.update({carried.name: carried.shape for carried in node.carried})
    _require(len(graph.outputs) > 0, "graph", "it has no output")
    for output in graph.outputs:
        _find(output, scope, "graph outputs")


def _agrees(node: ir.Operation, shapes: list[ir.Shape]) -> bool:
    shape = node.shape
    match node, shapes:
        case ir.Input() | ir.Parameter(), []:
            return True
        case ir.Gemm(), [x, (columns, inner)]:
            return x[-1] == inner and shape == (*x[:-1], columns)
        case ir.Add(), [x, y]:
            return x == shape and _broadcasts(y, x)
        case ir.Gelu(), [x]:
            return x == shape
        case ir.LayerNorm(), [x, gain, bias]:
            return x == shape and gain == bias == x[-1:]
        case ir.Attention(heads=heads), [(batch, _, width) as q, k, v]:
            fits = len(k) == 3 and (k[0], k[2]) == (batch, width)
            return fits and q == shape and k == v and heads > 0 and width % heads == 0
        case ir.Reshape(), [x]:
            return math.prod(x) == math.prod(shape)
        case ir.Broadcast(), [x]:
            return _broadcasts(x, shape)
        case ir.Slice(axis=axis, start=start), [x]:
            return _same_but(axis, x, shape) and 0 <= start <= x[axis] - shape[axis]
        case ir.Transpose(axes=axes), [x]:
            return sorted(axes) == list(range(len(x))) and shape == tuple(x[axis] for axis in axes)
        case ir.Concat(axis=axis), [_, *_]:
            return (
                all(_same_but(axis, x, shape) for x in shapes) and sum(x[axis] for x in shapes) == shape[axis]
            )
    return False


def _broadcasts(small: ir.Shape, large: ir.Shape) -> bool:
    return len(small) <= len(large) and all(
        s in (1, n) for s, n in zip(small[::-1], large[::-1], strict=False)
    )


def _same_but(axis: int, a: ir.Shape, b: ir.Shape) -> bool:
    return 0 <= axis < len(a) == len(b) and a[:axis] + a[axis + 1 :] == b[:axis] + b[axis + 1 :]


def _size(tensor: ir.Tensor) -> int:
    if tensor.rows is None:
        return math.prod(tensor.shape)
    return len(range(tensor.shape[0])[slice(*tensor.rows)]) * math.prod(tensor.shape[1:])


def _find(name: str, scope: dict[str, ir.Shape], reader: str) -> ir.Shape:
    _require(name in scope, reader, f"no value {name!r} is in scope. {suggestion(name, scope)}")
    return scope[name]


def _require(holds: bool, name: str, complaint: str) -> None:
    if not holds:
        raise BuildError(f"{name}: {complaint}")
