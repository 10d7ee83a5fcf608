"""What sum, mean and maximum along axes share."""

import math

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.calls import COLUMN, Kernel, Source
from ipubuild.ipu.chip.kernels import variant
from ipubuild.ipu.compiler.ops._base import Operator, axis_of, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape

KERNEL = Kernel(
    "reduce",
    reads={"x": "fp16(rows, x_columns)"},
    writes={"out": COLUMN},
    arguments={"rows": "size", "x_columns": "size", "multiplier": "float"},
    cycles="layernorm(rows, padded(x_columns))",
    whole_rows=True,
    uses_statistics=True,
    keeps_padding=True,
    source=Source("reduce.c"),
)


@frozen
class Reduction(Operator):
    axes: tuple[int, ...] = (-1,)
    keepdims: bool = False

    def shape(self, x: Shape) -> Shape:
        """With no axis left, the result is [1]."""
        axes = {axis_of(x, axis) for axis in self.axes}
        require(len(axes) == len(self.axes), "an axis is named twice")
        sizes = [
            1 if axis in axes else size for axis, size in enumerate(x) if self.keepdims or axis not in axes
        ]
        return tuple(sizes) or (1,)

    def reduce(self, work: Lowering, x: Operand, *, maximum: bool = False, mean: bool = False) -> Operand:
        """The axis that the rows lie along takes one kernel, and all the others take another."""
        axes, last = {axis_of(x.shape, axis) for axis in self.axes}, x.row_axis
        order = [*sorted(axes - {last}), *sorted({*range(len(x.shape))} - axes - {last}), last]
        depth, width = math.prod(x.shape[axis] for axis in axes - {last}), x.shape[last]
        stack = x.transposed(*order).reshaped(depth, math.prod(x.shape) // depth // width, width)
        if last in axes and width > 1:
            stack = work.rowwise(variant(KERNEL, maximum=maximum), stack, multiplier=1 / width if mean else 1)
        result = work.reduced(stack, maximum=maximum, multiplier=1 / depth if mean else 1)
        kept = result.reshaped(*(1 if axis in axes else x.shape[axis] for axis in order))
        return kept.transposed(*np.argsort(order).tolist()).reshaped(*self.shape(x.shape))
