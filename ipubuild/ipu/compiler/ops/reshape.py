"""The same elements in the same order, in another shape."""

import math
from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Reshape(Movement):
    to: Shape

    def shape(self, x: Shape) -> Shape:
        require(min(self.to, default=1) > 0, f"{list(self.to)} must give every size, each above zero")
        require(math.prod(x) == math.prod(self.to), f"{list(self.to)} has another number of elements")
        return self.to

    def evaluate(self, x: Array) -> Any:
        return x.reshape(self.to)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return x.reshaped(*self.to)
