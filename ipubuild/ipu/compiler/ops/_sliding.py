"""Windows that slide over the last axes of `x[batch, channels, ...]`, for convolution and pooling."""

import math
from typing import Any

import numpy as np
from attrs import frozen
from numpy.lib.stride_tricks import sliding_window_view

from ipubuild.ipu.chip.chip import round_up
from ipubuild.ipu.compiler.ops._base import Array, Operator, moved, require
from ipubuild.ipu.compiler.ops._lowering import Operand, Shape

_MOST_POOLED = 1 << 29  # This is more than the chip holds.


@frozen
class Sliding(Operator):
    """Each attribute has an entry for each axis that the windows slide over."""

    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    def positions(self, x: Shape, window: Shape) -> Shape:
        require(len(x) in (3, 4), "x must be [batch, channels, length] or [batch, channels, height, width]")
        count = len(x) - 2
        lengths = {len(each) for each in (window, self.stride, self.padding, self.dilation)}
        require(lengths == {count}, f"the window, stride, padding and dilation each need {count} axes")
        require(min(*window, *self.stride, *self.dilation) > 0, "a window, stride or dilation is below 1")
        require(min(map(min, self.padding)) >= 0, "a padding is negative")
        axes = zip(x[2:], window, self.padding, self.dilation, strict=True)
        spare = [size + sum(pair) - (taps - 1) * apart - 1 for size, taps, pair, apart in axes]
        require(min(spare) >= 0, "the window is larger than the padded input")
        return tuple(each // stride + 1 for each, stride in zip(spare, self.stride, strict=True))

    def windows(self, x: Array, window: Shape, fill: float) -> Array:
        """For `evaluate`: [batch, channels, positions..., taps]."""
        padded = np.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=fill)
        spans = [(taps - 1) * apart + 1 for taps, apart in zip(window, self.dilation, strict=True)]
        every: Any = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
        chosen: Array = every[..., *(slice(None, None, step) for step in (*self.stride, *self.dilation))]
        return chosen.reshape(*chosen.shape[: x.ndim], -1)

    def indices(self, x: Shape, window: Shape) -> list[Array]:
        """For `lower`: on each axis, the element at each [position, tap], or -1 in the padding."""
        found = []
        for axis, count in enumerate(self.positions(x, window)):
            starts = np.arange(count) * self.stride[axis] - self.padding[axis][0]
            index = np.add.outer(starts, np.arange(window[axis]) * self.dilation[axis])
            found.append(np.where((index >= 0) & (index < x[2 + axis]), index, -1))
        return found


@frozen
class Pool(Sliding):
    window: Shape
    numerics = "steady"

    def shape(self, x: Shape) -> Shape:
        positions = self.positions(x, self.window)
        count = x[0] * round_up(x[1], 16) * math.prod(positions) * math.prod(self.window)
        require(
            count <= _MOST_POOLED, f"its windows hold {count:,} values, and the limit is {_MOST_POOLED:,}"
        )
        sees_input = all((index >= 0).any(axis=1).all() for index in self.indices(x, self.window))
        require(sees_input, "a window lies wholly in the padding")
        return (*x[:2], *positions)


def patches(x: Operand, indices: list[Array]) -> Operand:
    """[taps, batch x positions, channels]. With the channels along the rows, each tap is a copy of rows."""
    batch, channels, axes = *x.shape[:2], len(indices)
    x = moved(x.in_rows_along(1), 1, -1)
    for axis, index in enumerate(indices, 1):
        x = x.taken(axis, index.ravel())
    x = x.reshaped(batch, *(size for index in indices for size in index.shape), channels)
    x = x.transposed(*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes, 2), -1)
    return x.reshaped(math.prod(x.shape[:axes]), math.prod(x.shape[axes:-1]), channels)


def channels_first(rows: Operand, shape: Shape) -> Operand:
    """From [batch x positions, channels] to `shape`."""
    return moved(rows.reshaped(shape[0], *shape[2:], shape[1]), -1, 1)
