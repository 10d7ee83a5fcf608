"""Convolution of `x[batch, channels, ...]` with `weight[outputs, channels / groups, ...]`, as in torch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Multiply, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape
from ipubuild.ipu.compiler.ops._sliding import Sliding, channels_first, patches

_PANEL = 16  # Channels. Copies of whole panels are by far the cheapest.


@frozen
class Conv(Sliding):
    groups: int = 1
    fp16: bool = False
    multiplies = True
    purposes = "value", "matrix"

    def scaled(self) -> Sequence[str]:
        return [] if self.fp16 else [""]

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        require(len(weight) == len(x), "x and the weight need the same number of axes")
        positions = self.positions(x, weight[2:])
        divides = self.groups > 0 and x[1] % self.groups == weight[0] % self.groups == 0
        require(divides, f"the channels of x and of the result do not divide into {self.groups} groups")
        require(weight[1] * self.groups == x[1], f"the weight's second axis must be {x[1] // self.groups}")
        require(bias in (None, weight[:1]), f"the bias must be [{weight[0]}]")
        return (x[0], weight[0], *positions)

    def macs(self, x: Shape, weight: Shape, bias: Shape | None = None) -> int:
        return math.prod(self.shape(x, weight)) * math.prod(weight[1:])

    def evaluate(self, x: Array, weight: Array, bias: Array | None = None, *, multiply: Multiply) -> Any:
        windows = np.moveaxis(self.windows(x, weight.shape[2:], 0), 1, -2)
        left = windows.reshape(-1, self.groups, weight[0].size).swapaxes(0, 1)
        sums = multiply("", left, weight.reshape(self.groups, -1, weight[0].size).swapaxes(1, 2))
        result = sums.swapaxes(0, 1).reshape(*windows.shape[:-2], -1)
        return np.moveaxis(result if bias is None else result + bias, -1, 1)

    def lower(self, work: Lowering, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
        shape, indices = self.shape(x.shape, weight.shape), self.indices(x.shape, weight.shape[2:])
        # Where each row of a window is whole panels of x as it lies, nothing need be transposed.
        runs = indices[-1]
        is_in_panels = runs.shape[1] % _PANEL == 0 and np.array_equal(runs.ravel(), np.arange(x.shape[-1]))
        if is_in_panels and self.groups == 1 and x.row_axis == len(x.shape) - 1:
            left, right = _windows_as_rows(x, indices), weight.reshaped(shape[1], math.prod(weight.shape[1:]))
            sums = work.product(left, right, prefer_fp8=not self.fp16)
        else:
            sums = self._by_channels(work, x, weight, indices)
        result = channels_first(sums, shape)
        if bias is None:
            return result
        return work.apply("bias", "add", result, bias.reshaped(shape[1], *[1] * len(indices)))

    def _by_channels(self, work: Lowering, x: Operand, weight: Operand, indices: list[Array]) -> Operand:
        """Gives [batch x positions, groups, outputs of a group]. The channels go along the device's rows."""
        rows = x.shape[0] * math.prod(map(len, indices))
        groups, weight = self._in_whole_panels(work, weight)
        if x.shape[1] < _PANEL and len(indices) == 2:
            x, weight = _with_rows_as_channels(x, weight, indices[0])
            indices = [np.arange(len(indices[0]))[:, None], indices[1]]
        padding = [-1] * (-weight.shape[1] % _PANEL)
        x, weight = (each.taken(1, [*range(each.shape[1]), *padding]) for each in (x, weight))
        (outputs, channels), taps = weight.shape[:2], math.prod(weight.shape[2:])
        batch = [groups] if groups > 1 else []
        left = patches(x, indices).reshaped(taps, rows, groups, channels).transposed(2, 1, 0, 3)
        right = weight.reshaped(outputs, channels, taps).transposed(0, 2, 1)
        sums = work.product(
            left.reshaped(*batch, rows, taps * channels),
            right.reshaped(*batch, outputs // groups, taps * channels),
            prefer_fp8=not self.fp16,
        )
        return sums.reshaped(groups, rows, outputs // groups).transposed(1, 0, 2)

    def _in_whole_panels(self, work: Lowering, weight: Operand) -> tuple[int, Operand]:
        """Joins narrow groups into wider ones, whose weights are zero off the diagonal."""
        outputs, channels, *window = weight.shape
        joined = _PANEL // math.gcd(_PANEL, channels, outputs // self.groups)
        joined = self.groups if self.groups % joined else joined
        if joined == 1:
            return self.groups, weight
        groups, taps = self.groups // joined, math.prod(window)
        blocks = weight.reshaped(groups, joined, outputs // self.groups, 1, channels * taps)
        diagonal = work.constant("diagonal", np.eye(joined).reshape(joined, 1, joined, 1))
        spread = work.apply("blocks", "multiply", blocks, diagonal)
        return groups, spread.reshaped(outputs, joined * channels, *window)


def _windows_as_rows(x: Operand, indices: list[Array]) -> Operand:
    """Gives [batch x positions, channels x taps], for windows that tile the last axis."""
    (batch, channels), axes = x.shape[:2], len(indices)
    x = x.taken(2, indices[0].ravel()).reshaped(
        batch, channels, *(size for each in indices for size in each.shape)
    )
    x = x.transposed(0, *range(2, 2 * axes + 2, 2), 1, *range(3, 2 * axes + 2, 2))
    return x.reshaped(math.prod(x.shape[: axes + 1]), math.prod(x.shape[axes + 1 :]))


def _with_rows_as_channels(x: Operand, weight: Operand, index: Array) -> tuple[Operand, Operand]:
    """An image has too few channels to fill a panel, so the rows of each window join them."""
    (batch, channels, _, width), (positions, taps) = x.shape, index.shape
    rows = x.taken(2, index.T.ravel()).reshaped(batch, channels * taps, positions, width)
    return rows, weight.reshaped(weight.shape[0], channels * taps, 1, weight.shape[3])
