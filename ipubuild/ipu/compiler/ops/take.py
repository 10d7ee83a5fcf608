"""The elements of one axis at fixed indices. The index -1 gives zeros."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, axis_of, require, resized
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Take(Movement):
    axis: int
    indices: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        size = x[axis_of(x, self.axis)]
        require(all(-1 <= index < size for index in self.indices), f"an index leaves an axis of {size}")
        return resized(x, self.axis, len(self.indices))

    def evaluate(self, x: Array) -> Any:
        zeros = np.zeros(resized(x.shape, self.axis, 1), x.dtype)
        return np.concatenate([x, zeros], self.axis).take(self.indices, self.axis)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return x.taken(self.axis, self.indices)
