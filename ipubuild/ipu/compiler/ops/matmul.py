"""`x[..., R, K]` times `y[..., K, C]`, with the leading axes broadcast."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Multiply, Operator, broadcast, moved, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Matmul(Operator):
    fp16: bool = False
    multiplies = True
    purposes = "value", "transposed matrix"

    def scaled(self) -> Sequence[str]:
        return [] if self.fp16 else [""]

    def shape(self, x: Shape, y: Shape) -> Shape:
        require(min(len(x), len(y)) >= 2, "each needs at least two axes")
        require(x[-1] == y[-2], f"the inner sizes are {x[-1]} and {y[-2]}")
        return (*broadcast(x[:-2], y[:-2]), x[-2], y[-1])

    def macs(self, x: Shape, y: Shape) -> int:
        return math.prod(self.shape(x, y)) * x[-1]

    def evaluate(self, x: Array, y: Array, *, multiply: Multiply) -> Any:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        return multiply("", *(np.broadcast_to(each, batch + each.shape[-2:]) for each in (x, y)))

    def lower(self, work: Lowering, x: Operand, y: Operand) -> Operand:
        *batch, rows, columns = shape = self.shape(x.shape, y.shape)
        inner, prefer_fp8, y = x.shape[-1], y.is_weight and not self.fp16, moved(y, -1, -2)
        if math.prod(y.shape[:-2]) == 1:
            y = y.reshaped(columns, inner)
        else:
            x, y = (
                each.in_rows_along(-1).broadcast(*batch, size, inner).reshaped(math.prod(batch), size, inner)
                for each, size in ((x, rows), (y, columns))
            )
        return work.product(x, y, prefer_fp8=prefer_fp8).reshaped(*shape)
