"""What sum, mean and maximum along axes share."""

import math
from typing import ClassVar

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.compiler.ops._base import Operator, axis_of, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Reduction(Operator):
    axes: tuple[int, ...] = (-1,)
    keepdims: bool = False

    kind: ClassVar[str]  # "sum", "mean" or "max".

    def shape(self, x: Shape) -> Shape:
        """With no axis left, the result is [1]."""
        axes = {axis_of(x, axis) for axis in self.axes}
        require(len(axes) == len(self.axes), "an axis is named twice")
        if self.keepdims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(x))
        return tuple(size for axis, size in enumerate(x) if axis not in axes) or (1,)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        """The axis that the rows lie along takes one kernel, and all the others take another."""
        maximum, mean = self.kind == "max", self.kind == "mean"
        axes, last = {axis_of(x.shape, axis) for axis in self.axes}, x.row_axis
        order = [*sorted(axes - {last}), *sorted({*range(len(x.shape))} - axes - {last}), last]
        depth, width = math.prod(x.shape[axis] for axis in axes - {last}), x.shape[last]
        stack = x.transposed(*order).reshaped(depth, math.prod(x.shape) // depth // width, width)
        if last in axes and width > 1:
            stack = work.rowwise(kernels.reduce(maximum), stack, multiplier=1 / width if mean else 1)
        result = work.reduced(stack, maximum=maximum, multiplier=1 / depth if mean else 1)
        kept = result.reshaped(*(1 if axis in axes else x.shape[axis] for axis in order))
        return kept.transposed(*np.argsort(order).tolist()).reshaped(*self.shape(x.shape))
