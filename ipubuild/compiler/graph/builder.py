"""The Python API for writing a graph."""

from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from ipubuild.compiler.graph import ir
from ipubuild.compiler.graph.verify import verify
from ipubuild.errors import BuildError

MAX_ITERATIONS = 4096  # What a package may hold.


@frozen
class Value:
    name: str
    shape: ir.Shape


class GraphBuilder:
    """Collects operations. Each takes the name by which recipes, scales and errors will know it."""

    def __init__(self) -> None:
        self._nodes: list[ir.Operation | ir.Repeat] = []

    def input(self, name: str, shape: Sequence[int]) -> Value:
        return self._add(ir.Input(name, tuple(shape), ()))

    def parameter(self, name: str, shape: Sequence[int], *tensors: ir.Tensor) -> Value:
        """The checkpoint's tensor `name`, or else `tensors` flattened and joined.

        In a Repeat, `{i}` in a tensor's name stands for the iteration.
        """
        return self._add(ir.Parameter(name, tuple(shape), (), (tensors or (ir.Tensor(name, tuple(shape)),),)))

    def gemm(self, name: str, x: Value, weight: Value, *, fp16: bool = False) -> Value:
        """`x[..., K]` times the transpose of `weight[C, K]`. `fp16` keeps it out of FP8 in an FP8 build."""
        return self._add(ir.Gemm(name, (*x.shape[:-1], weight.shape[0]), (x.name, weight.name), fp16))

    def add(self, name: str, x: Value, y: Value) -> Value:
        """`x` plus `y`, which is broadcast to the shape of `x`."""
        return self._add(ir.Add(name, x.shape, (x.name, y.name)))

    def gelu(self, name: str, x: Value, *, exact: bool = False) -> Value:
        return self._add(ir.Gelu(name, x.shape, (x.name,), exact))

    def layernorm(self, name: str, x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
        return self._add(ir.LayerNorm(name, x.shape, (x.name, gain.name, bias.name), float(epsilon)))

    def attention(self, name: str, q: Value, k: Value, v: Value, *, heads: int) -> Value:
        """Scaled dot-product attention of `q[B, Tq, W]` over `k, v[B, Tk, W]`."""
        return self._add(ir.Attention(name, q.shape, (q.name, k.name, v.name), heads))

    def reshape(self, name: str, x: Value, shape: Sequence[int]) -> Value:
        return self._add(ir.Reshape(name, tuple(shape), (x.name,)))

    def broadcast(self, name: str, x: Value, shape: Sequence[int]) -> Value:
        return self._add(ir.Broadcast(name, tuple(shape), (x.name,)))

    def slice(self, name: str, x: Value, axis: int, start: int, stop: int) -> Value:
        axis = _axis(name, x, axis)
        return self._add(ir.Slice(name, _resized(x, axis, stop - start), (x.name,), axis, start))

    def transpose(self, name: str, x: Value, axes: Sequence[int]) -> Value:
        order = tuple(_axis(name, x, axis) for axis in axes)
        return self._add(ir.Transpose(name, tuple(x.shape[axis] for axis in order), (x.name,), order))

    def concat(self, name: str, parts: Sequence[Value], axis: int) -> Value:
        axis = _axis(name, parts[0], axis)
        shape = _resized(parts[0], axis, sum(sum(part.shape[axis : axis + 1]) for part in parts))
        return self._add(ir.Concat(name, shape, tuple(part.name for part in parts), axis))

    def repeat(
        self, name: str, count: int, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs `body(*carried)` `count` times, each time on its last results. `body` is traced once."""
        if not 1 <= count <= MAX_ITERATIONS:
            raise BuildError(
                f"{name}: a Repeat runs at least once and at most {MAX_ITERATIONS} times, not {count}"
            )
        variables = [Value(f"{name}.{index}", value.shape) for index, value in enumerate(carried)]
        outer, self._nodes = self._nodes, []
        yielded = body(*variables)
        inner, self._nodes = self._nodes, outer
        if len(yielded) != len(carried):
            raise BuildError(
                f"{name}: the body returns {len(yielded)} values for {len(carried)} carried ones"
            )
        iterated: list[ir.Parameter] = []
        operations: list[ir.Operation] = []
        for node in inner:
            if isinstance(node, ir.Repeat):
                raise BuildError(f"{node.name}: a Repeat cannot be inside another ({name})")
            if not isinstance(node, ir.Parameter):
                operations.append(node)
            elif any("{i}" in tensor.name for tensor in node.sources[0]):
                iterated.append(_iterate(node, count))
            else:
                outer.append(node)
        read = {operand for node in operations for operand in node.operands} | {y.name for y in yielded}
        local = {node.name for node in (*operations, *iterated)} | {variable.name for variable in variables}
        loop = [
            ir.Carried(variable.name, variable.shape, initial.name, result.name)
            for variable, initial, result in zip(variables, carried, yielded, strict=True)
        ]
        outer.append(
            ir.Repeat(
                name, count, tuple(loop), tuple(sorted(read - local)), tuple(iterated), tuple(operations)
            )
        )
        return variables

    def finish(self, *outputs: Value) -> ir.Graph:
        graph = ir.Graph(tuple(self._nodes), tuple(output.name for output in outputs))
        verify(graph)
        return graph

    def _add(self, node: ir.Operation) -> Value:
        self._nodes.append(node)
        return Value(node.name, node.shape)


def _iterate(parameter: ir.Parameter, count: int) -> ir.Parameter:
    sources = [
        tuple(evolve(tensor, name=tensor.name.replace("{i}", str(i))) for tensor in parameter.sources[0])
        for i in range(count)
    ]
    return evolve(parameter, sources=tuple(sources))


def _axis(name: str, x: Value, axis: int) -> int:
    if not -len(x.shape) <= axis < len(x.shape):
        raise BuildError(f"{name}: {list(x.shape)} has no axis {axis}")
    return axis % len(x.shape)


def _resized(x: Value, axis: int, size: int) -> ir.Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])
