"""The softmax along one axis."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.compiler.ops._base import Array, Operator, axis_of, moved
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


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
        return moved(work.rowwise(kernels.ROW_SOFTMAX, moved(x, self.axis, -1)), -1, self.axis)
