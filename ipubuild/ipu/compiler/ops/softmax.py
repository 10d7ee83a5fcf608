"""The softmax along one axis."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.calls import MATRIX, SIZES, Kernel, Source
from ipubuild.ipu.compiler.ops._base import Array, Operator, axis_of, moved
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape

KERNEL = Kernel(
    "row_softmax",
    reads={"x": MATRIX},
    writes={"out": MATRIX},
    arguments=SIZES,
    cycles="softmax(rows, padded(columns))",
    whole_rows=True,
    uses_statistics=True,
    source=Source("row_softmax.c"),
)


@frozen
class Softmax(Operator):
    axis: int = -1
    numerics = "sensitive"

    def shape(self, x: Shape) -> Shape:
        axis_of(x, self.axis)
        return x

    def evaluate(self, x: Array) -> Any:
        weights = np.exp(x - x.max(self.axis, keepdims=True))
        return weights / weights.sum(self.axis, keepdims=True)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return moved(work.rowwise(KERNEL, moved(x, self.axis, -1)), -1, self.axis)
