"""Checks that a graph's names resolve and its shapes agree."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import inputs, ir
from ipubuild.ipu.package import steps


def verify(graph: ir.Graph) -> None:
    scope: dict[str, ir.Shape] = {}
    taken: set[str] = set()
    results: dict[str, ir.Shape] = {}
    given = {node.name: node.shape for node in graph.nodes if isinstance(node, ir.Input)}

    def define(name: str, shape: ir.Shape, scope: dict[str, ir.Shape]) -> None:
        _require(isinstance(name, str), "graph", f"a name must be a string, not {name!r:.60}")
        _require(name not in taken, name, "the name is used twice")
        _require(len(shape) > 0 and min(shape) > 0, name, f"the shape {list(shape)} is empty")
        taken.add(name)
        scope[name] = shape

    def check(node: ir.Operation, scope: dict[str, ir.Shape], iterations: int) -> None:
        shapes = [_find(operand, scope, node.name) for operand in node.operands]
        if isinstance(node, ir.Columns):
            *rows, columns = shape_of(node.name, node.op, node.attributes, shapes[:2])
            is_inside = node.shape[:-1] == tuple(rows) and node.start + node.shape[-1] <= columns
            _require(is_inside, node.name, f"it is no part of a product of {[*rows, columns]}")
        elif isinstance(node, ir.Apply):
            made = shape_of(node.name, node.op, node.attributes, shapes)
            _require(made == node.shape, node.name, f"{node.op} makes {list(made)}, not {list(node.shape)}")
        if isinstance(node, ir.Constant):
            _require(len(node.data) == 8 * math.prod(node.shape), node.name, "its data do not fill its shape")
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
        _require(node.name != "", "graph", "a Repeat needs a name")
        _require(node.count >= 1, node.name, "a Repeat runs at least once")
        define(node.name, (node.count,), {})
        inner = {name: _find(name, scope, node.name) for name in node.invariant}
        for carried in node.carried:
            define(carried.name, carried.shape, inner)
        for stream in node.inputs:
            shapes = [given.get(name) for name in stream.arrays]
            _require(shapes == [stream.shape] * node.count, stream.name, "each iteration needs such an input")
            define(stream.name, stream.shape, inner)
        for parameter in node.iterated:
            check(parameter, inner, node.count)
        for operation in node.body:
            _require(not isinstance(operation, ir.Input), operation.name, "an input cannot be in a Repeat")
            check(operation, inner, 1)
        for carried in node.carried:
            ends = {_find(carried.initial, scope, node.name), _find(carried.yielded, inner, node.name)}
            _require(ends == {carried.shape}, carried.name, "a carried value must keep its shape")
        for stream in node.outputs:
            is_sound = (_find(stream.name, inner, node.name), len(stream.arrays)) == (
                stream.shape,
                node.count,
            )
            _require(is_sound, stream.name, "each iteration needs such an output")
            results |= dict.fromkeys(filter(None, stream.arrays), stream.shape)
        scope.update({carried.name: carried.shape for carried in node.carried})
    _require(len(graph.results()) > 0, "graph", "it has no output")
    for name, value in graph.final().items():
        is_alone = name not in results and (name == value or name not in graph.outputs)
        results[name] = _find(value, scope, "graph outputs")
        _require(is_alone, name, "two outputs have this name")
    known = {node.name: node.shape for node in graph.given() if node.integer}
    steps.check(graph.host, known)
    known |= {step.name: step.shape for step in graph.host}
    graph.ending.check(known, results)
    integers = inputs.integers(graph)
    for reader, operand, purpose in inputs.uses(graph):
        is_sound = purpose != "index" or operand in integers
        _require(is_sound, reader.name, f"{operand} must be an integer input or constant, or a view of those")
        complaint = "holds integers or booleans, and a mask is added. Give floats, or use `padding`"
        _require(purpose != "mask" or operand not in integers, reader.name, f"{operand} {complaint}")


def shape_of(name: str, op: str, attributes: Mapping[str, Any], shapes: Sequence[ir.Shape]) -> ir.Shape:
    """What the operator's shape rule gives."""
    with prefixed(name):
        operator = ops.operator(op, attributes)
    try:
        inspect.signature(operator.shape).bind(*shapes)
    except TypeError as error:
        raise BuildError(f"{name}: {op} cannot take {len(shapes)} operands: {error}") from None
    given = ", ".join(str(list(each)) for each in shapes) or "nothing"
    with prefixed(f"{name}: {op} cannot take {given}", ValueError):
        return operator.shape(*shapes)


def _size(tensor: ir.Tensor) -> int:
    if tensor.rows is None:
        return math.prod(tensor.shape)
    return len(range(tensor.shape[0])[slice(*tensor.rows)]) * math.prod(tensor.shape[1:])


def _find(name: str, scope: dict[str, ir.Shape], reader: str) -> ir.Shape:
    if name not in scope:
        raise BuildError(f"{reader}: no value {name!r} is in scope. {suggestion(name, scope)}")
    return scope[name]


def _require(holds: bool, name: str, complaint: str) -> None:
    if not holds:
        raise BuildError(f"{name}: {complaint}")
