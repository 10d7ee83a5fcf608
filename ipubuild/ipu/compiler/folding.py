"""Computes what depends only on weights, in float64 and with no BLAS, so that all machines agree."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipubuild.core.errors import prefixed
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.ops._base import Movement

Array = NDArray[Any]
_RUN = 1 << 16  # Products made at a time, so that they stay in the cache.


def value(nodes: Sequence[ir.Operation], read: Callable[[ir.Tensor], Array]) -> Array:
    """That of the last node. Each reads only those before it, and a parameter has one source."""
    values: dict[str, Array] = {}
    for node in nodes:
        if isinstance(node, ir.Apply):
            with prefixed(node.name), np.errstate(all="ignore"):
                operator = ops.operator(node.op, node.attributes)
                # A large matrix is spared a wider copy if it is only moved, and `multiply` widens its own.
                moves = isinstance(operator, Movement)
                kind = None if moves or node.op in ("gemm", "matmul") else np.float64
                operands = [np.asarray(values[name], kind) for name in node.operands]
                result = np.asarray(operator.result(operands, multiply), None if moves else np.float64)
        elif isinstance(node, ir.Parameter):
            parts = [read(tensor).ravel() for tensor in node.sources[0]]
            result = np.concatenate(parts) if parts[1:] else parts[0]
        else:
            assert isinstance(node, ir.Constant)
            result = np.frombuffer(node.data, "<f8")
        values[node.name] = result.reshape(node.shape)
    return values[nodes[-1].name]


def multiply(suffix: str, left: Array, right: Array) -> Array:
    left = np.asarray(left, np.float64)
    if left.shape[:-1] == (1,) and right.ndim == 2:
        return _row_times(left, right)
    product: Array = np.einsum("...ik,...kj->...ij", left, np.asarray(right, np.float64), optimize=False)
    return product


def _row_times(row: Array, matrix: Array) -> Array:
    """numpy sums a contiguous run in one order, whatever the CPU."""
    step = max(1, _RUN // row.size)
    starts = range(0, matrix.shape[1], step)
    blocks = (matrix.T[at : at + step].astype(np.float64, order="C") for at in starts)
    return np.concatenate([np.multiply(block, row, out=block).sum(axis=1) for block in blocks])[None]
