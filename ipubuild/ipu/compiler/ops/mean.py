"""The mean along axes."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand
from ipubuild.ipu.compiler.ops._reduction import Reduction


@frozen
class Mean(Reduction):
    def evaluate(self, x: Array) -> Any:
        return x.mean(self.axes, float, keepdims=True).reshape(self.shape(x.shape))

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return self.reduce(work, x, mean=True)
