"""Repeats an array to fill a shape, as numpy does."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, broadcast, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Broadcast(Movement):
    to: Shape
    folds = False  # That would only store copies.

    def shape(self, x: Shape) -> Shape:
        require(broadcast(x, self.to) == self.to, f"it does not broadcast to {list(self.to)}")
        return self.to

    def evaluate(self, x: Array) -> Any:
        return np.broadcast_to(x, self.to)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return x.broadcast(*self.to)
