"""The values that `x` had in the last `size` runs, along `axis`. It is zero for runs before the first.

This is a decoder's cache. An exchange is fixed ahead and cannot write at a position that arrives at run time,
so the newest value comes last, and each run moves the others up.
"""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, axis_of, require, resized
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Window(Movement):
    axis: int
    size: int

    folds = False

    def shape(self, x: Shape) -> Shape:
        require(x[axis_of(x, self.axis)] == 1, f"the axis {self.axis} must have a size of 1")
        require(self.size > 1, "the size must be at least 2")
        return resized(x, self.axis, self.size)

    def evaluate(self, x: Array, before: Array | None = None) -> Any:
        """`before` is its result in the last run."""
        before = np.zeros(self.shape(x.shape), x.dtype) if before is None else before
        return np.concatenate([np.delete(before, 0, self.axis), x], self.axis)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return work.window(x, axis_of(x.shape, self.axis), self.size)
