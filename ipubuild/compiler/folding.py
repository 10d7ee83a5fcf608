"""Computes what depends only on weights, in float64 and with no BLAS, so that all machines agree."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.compiler import ops
from ipubuild.compiler.graph import ir
from ipubuild.errors import prefixed

Array = NDArray[Any]


def value(nodes: Sequence[ir.Operation], read: Callable[[ir.Tensor], Array]) -> Array:
    """That of the last node. Each reads only those before it, and a parameter has one source."""
    values: dict[str, Array] = {}
    for node in nodes:
        if isinstance(node, ir.Apply):
            with prefixed(node.name), np.errstate(all="ignore"):
                operands = [values[name] for name in node.operands]
                result = ops.operator(node.op, node.attributes).result(operands, multiply)
        elif isinstance(node, ir.Parameter):
            result = np.concatenate([read(tensor).ravel() for tensor in node.sources[0]])
        else:
            assert isinstance(node, ir.Constant)
            result = np.frombuffer(node.data, "<f8")
        values[node.name] = np.asarray(result, np.float64).reshape(node.shape)
    return values[nodes[-1].name]


def multiply(suffix: str, left: Array, right: Array) -> Array:
    product: Array = np.einsum("...ik,...kj->...ij", left, right, optimize=False)
    return product
