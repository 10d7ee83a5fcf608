"""The part of the graph builder that knows no operator: it collects nodes, and traces loops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import asdict, evolve, frozen
from numpy.typing import ArrayLike

from ipubuild.core import codec
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.verify import shape_of, verify

MAX_ITERATIONS = 4096  # What a package may hold.


@frozen
class Value:
    name: str
    shape: ir.Shape


class Nodes:
    def __init__(self) -> None:
        self._nodes: list[ir.Operation | ir.Repeat] = []

    def input(self, name: str, shape: Sequence[int], *, integer: bool = False) -> Value:
        return self._add(ir.Input(name, _sizes(name, shape), (), bool(integer)))

    def parameter(self, name: str, shape: Sequence[int], *tensors: ir.Tensor) -> Value:
        """The checkpoint's tensor `name`, or else `tensors` flattened and joined.

        In a Repeat, `{i}` in a tensor's name stands for the iteration.
        """
        sizes = _sizes(name, shape)
        return self._add(ir.Parameter(name, sizes, (), (tensors or (ir.Tensor(name, sizes),),)))

    def constant(self, name: str, values: ArrayLike) -> Value:
        """Numbers that are part of the graph. A single one has the shape [1]."""
        return self._add(constant(name, values))

    def apply(self, op: str, name: str, /, *operands: Value | float, **attributes: Any) -> Value:
        """Any operator, by the name of its file. A number among the operands becomes a constant."""
        if not isinstance(name, str):
            raise BuildError(f"{op}: its first argument is the operation's name, not {name!r:.60}")
        attributes = {
            key: np.asarray(each).tolist() if isinstance(each, np.ndarray | range) else each
            for key, each in attributes.items()
        }
        values = [self._value(name, index, operand) for index, operand in enumerate(operands)]
        with prefixed(name):
            complete = codec.unstructure(asdict(ops.operator(op, codec.unstructure(attributes, where=op))))
        shape = shape_of(name, op, complete, [value.shape for value in values])
        return self._add(ir.Apply(name, shape, tuple(value.name for value in values), op, complete))

    def repeat(
        self, name: str, count: int, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs `body(*carried)` `count` times, each time on its last results. `body` is traced once."""
        if not 1 <= count <= MAX_ITERATIONS:
            raise BuildError(
                f"{name}: a Repeat runs at least once and at most {MAX_ITERATIONS} times, not {count}"
            )
        _check_values(name, "`carried`", carried)
        variables = [Value(f"{name}.{index}", value.shape) for index, value in enumerate(carried)]
        outer, self._nodes = self._nodes, []
        yielded = body(*variables)
        inner, self._nodes = self._nodes, outer
        _check_values(name, "what its body returns", yielded)
        if len(yielded) != len(carried):
            raise BuildError(
                f"{name}: the body returns {len(yielded)} values for {len(carried)} carried ones"
            )
        iterated: list[ir.Parameter] = []
        operations: list[ir.Operation] = []
        for node in inner:
            if isinstance(node, ir.Repeat):
                raise BuildError(f"{node.name}: a Repeat cannot be inside another ({name})")
            if isinstance(node, ir.Input | ir.Apply):
                operations.append(node)
            elif isinstance(node, ir.Parameter) and any("{i}" in tensor.name for tensor in node.sources[0]):
                iterated.append(_iterate(node, count))
            else:
                outer.append(node)
        read = {operand for node in operations for operand in node.operands} | {y.name for y in yielded}
        local = {node.name for node in (*operations, *iterated)} | {variable.name for variable in variables}
        loop = [
            ir.Carried(variable.name, variable.shape, initial.name, result.name)
            for variable, initial, result in zip(variables, carried, yielded, strict=True)
        ]
        invariant = tuple(sorted(read - local))
        outer.append(ir.Repeat(name, count, tuple(loop), invariant, tuple(iterated), tuple(operations)))
        return variables

    def finish(self, /, *outputs: Value, **named: Value) -> ir.Graph:
        """An output has the name of its value, or else of its keyword."""
        for output in *outputs, *named.values():
            if not isinstance(output, Value):
                raise BuildError(f"graph: an output must be a Value, not {output!r:.60}")
        renamed = tuple((name, output.name) for name, output in named.items())
        graph = ir.Graph(tuple(self._nodes), tuple(output.name for output in outputs), renamed)
        verify(graph)
        return graph

    def _value(self, name: str, index: int, operand: Value | float) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float | np.number):
            return self.constant(f"{name}/operand{index}", operand)
        raise BuildError(f"{name}: an operand must be a Value or a number, not {operand!r:.60}")

    def _add(self, node: ir.Operation) -> Value:
        if not node.shape or min(node.shape) < 1:
            raise BuildError(f"{node.name}: the shape {list(node.shape)} is empty")
        self._nodes.append(node)
        return Value(node.name, node.shape)


def constant(name: str, values: ArrayLike) -> ir.Constant:
    with prefixed(name, ValueError):
        array = np.atleast_1d(values)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise BuildError(f"{name}: a constant must hold real numbers, and no NaN")
    return ir.Constant(name, array.shape, (), array.astype("<f8").tobytes(), array.dtype.kind != "f")


def _check_values(name: str, what: str, values: Any) -> None:
    if not np.iterable(values) or not all(isinstance(each, Value) for each in values):
        raise BuildError(f"{name}: {what} must be a list of Values, not {values!r:.60}")


def _sizes(name: str, shape: Sequence[int]) -> ir.Shape:
    with prefixed(f"{name}: a shape is a list of whole numbers", TypeError):
        return tuple(map(operator.index, shape))


def _iterate(parameter: ir.Parameter, count: int) -> ir.Parameter:
    sources = [
        tuple(evolve(tensor, name=tensor.name.replace("{i}", str(i))) for tensor in parameter.sources[0])
        for i in range(count)
    ]
    return evolve(parameter, sources=tuple(sources))
