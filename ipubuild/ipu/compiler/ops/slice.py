"""The elements of one axis at `range(start, stop, step)`."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, axis_of, require, resized
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Slice(Movement):
    axis: int
    start: int
    stop: int
    step: int = 1

    def shape(self, x: Shape) -> Shape:
        require(self.step, "the step is zero")
        taken, size = range(self.start, self.stop, self.step), x[axis_of(x, self.axis)]
        require(taken, f"from {self.start} to {self.stop} is empty")
        inside = 0 <= self.start < size and -1 <= self.stop <= size
        require(inside, f"from {self.start} to {self.stop} leaves an axis of {size}")
        return resized(x, self.axis, len(taken))

    def evaluate(self, x: Array) -> Any:
        return x.take(range(self.start, self.stop, self.step), self.axis)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return x.taken(self.axis, range(self.start, self.stop, self.step))
