"""What a graph means: an FP32 evaluation in numpy that shares no code with lowering or the kernels."""

import math
from collections.abc import Callable, Mapping
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from ipubuild.compiler.graph import ir

Array = NDArray[np.float32]
Read = Callable[[ir.Tensor], NDArray[np.generic]]
Multiply = Callable[[str, Array, Array], Array]


def multiply_exactly(site: str, left: Array, right: Array) -> Array:
    return left @ right


def evaluate(
    graph: ir.Graph,
    read: Read,
    inputs: Mapping[str, Array],
    multiply: Multiply = multiply_exactly,
    observe: Callable[[ir.Operation, Array], Array] = lambda node, result: result,
) -> dict[str, Array]:
    """The graph's outputs. `read` gives a tensor's selected rows.

    Every matrix product goes through `multiply`, with the name that its FP8 scale has. Every operator's
    result goes through `observe`, which may replace it.
    """
    values = {name: np.asarray(array, np.float32) for name, array in inputs.items()}

    def run(node: ir.Operation, iteration: int = 0) -> None:
        if isinstance(node, ir.Parameter):
            parts = [np.asarray(read(tensor), np.float32).ravel() for tensor in node.sources[iteration]]
            values[node.name] = np.concatenate(parts).reshape(node.shape)
        elif not isinstance(node, ir.Input):
            values[node.name] = observe(
                node, _compute(node, [values[name] for name in node.operands], multiply)
            )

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
    return {name: values[name] for name in graph.outputs}


def _compute(
    node: ir.Gemm | ir.Add | ir.Gelu | ir.LayerNorm | ir.Attention | ir.View,
    operands: list[Array],
    multiply: Multiply,
) -> Array:
    x = operands[0]
    match node:
        case ir.Gemm():
            return multiply(node.name, x.reshape(-1, x.shape[-1]), operands[1].T).reshape(node.shape)
        case ir.Add():
            return x + operands[1]
        case ir.Gelu(exact=True):
            return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))), np.float32)
        case ir.Gelu():
            return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
        case ir.LayerNorm():
            centred = x - x.mean(axis=-1, keepdims=True)
            deviation = np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + node.epsilon)
            return np.asarray(centred / deviation * operands[1] + operands[2])
        case ir.Attention():
            return _attend(node, operands, multiply)
        case ir.Reshape():
            return x.reshape(node.shape)
        case ir.Broadcast():
            return np.broadcast_to(x, node.shape)
        case ir.Slice():
            return x.take(range(node.start, node.start + node.shape[node.axis]), node.axis)
        case ir.Transpose():
            return x.transpose(node.axes)
        case ir.Concat():
            return np.concatenate(operands, node.axis)
        case _:
            assert_never(node)


def _attend(node: ir.Attention, operands: list[Array], multiply: Multiply) -> Array:
    q, k, v = (x.reshape(*x.shape[:2], node.heads, -1).swapaxes(1, 2) for x in operands)
    scores = multiply(f"{node.name}/qk", q, k.swapaxes(2, 3)) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return multiply(f"{node.name}/pv", weights, v).swapaxes(1, 2).reshape(node.shape)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float32, x.size).reshape(x.shape)
