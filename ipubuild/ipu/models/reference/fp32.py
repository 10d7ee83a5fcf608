"""What a graph means: an FP32 evaluation in numpy that shares no code with lowering or the kernels."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from ipubuild.core.errors import prefixed
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.package import steps

Array = NDArray[np.float32]
Read = Callable[[ir.Tensor], NDArray[np.generic]]
Multiply = Callable[[str, Array, Array], Array]


def evaluate(
    graph: ir.Graph,
    read: Read,
    inputs: Mapping[str, Array],
    multiply: Multiply = lambda site, left, right: left @ right,
    observe: Callable[[ir.Apply, Array], Array] = lambda node, result: result,
) -> dict[str, Array]:
    """The graph's outputs. `read` gives a tensor's selected rows.

    Every matrix product goes through `multiply`, with the name that its FP8 scale has. Every operator's
    result goes through `observe`, which may replace it.
    """
    known = steps.run(graph.host, inputs)
    values = {name: np.asarray(array, np.float32) for name, array in known.items()}

    def run(node: ir.Operation, iteration: int = 0) -> None:
        if isinstance(node, ir.Parameter):
            parts = [np.asarray(read(tensor), np.float32).ravel() for tensor in node.sources[iteration]]
            values[node.name] = (np.concatenate(parts) if parts[1:] else parts[0]).reshape(node.shape)
        elif isinstance(node, ir.Constant):
            with np.errstate(over="ignore"):
                values[node.name] = np.frombuffer(node.data, "<f8").astype(np.float32).reshape(node.shape)
        elif isinstance(node, ir.Apply):
            operands = [values[name] for name in node.operands]
            values[node.name] = observe(node, _compute(node, operands, multiply))

    for node in graph.nodes:
        if not isinstance(node, ir.Repeat):
            run(node)
            continue
        values.update({carried.name: values[carried.initial] for carried in node.carried})
        for iteration in range(node.count):
            for parameter in node.iterated:
                run(parameter, iteration)
            for operation in node.body:
                run(operation)
            values.update({carried.name: values[carried.yielded] for carried in node.carried})
    return steps.finish(graph.ending, known, {name: values[value] for name, value in graph.results().items()})


def _compute(node: ir.Apply, operands: list[Array], multiply: Multiply) -> Array:
    with prefixed(node.name), np.errstate(all="ignore"):
        operator = ops.operator(node.op, node.attributes)
        result = operator.result(operands, lambda suffix, x, y: multiply(node.name + suffix, x, y))
        return np.asarray(result, np.float32)
