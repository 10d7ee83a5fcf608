"""Puts the axes in another order."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, axis_of, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Transpose(Movement):
    axes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        order = [axis_of(x, axis) for axis in self.axes]
        require(sorted(order) == list(range(len(x))), f"{list(self.axes)} must name each axis once")
        return tuple(x[axis] for axis in order)

    def evaluate(self, x: Array) -> Any:
        return x.transpose(self.axes)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        return x.transposed(*self.axes)
