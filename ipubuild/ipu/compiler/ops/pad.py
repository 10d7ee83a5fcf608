"""Adds elements before and after each axis, as numpy's pad does."""

from typing import Any, Literal

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Operator, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Pad(Operator):
    widths: tuple[tuple[int, int], ...]
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    value: float = 0.0
    numerics = "steady"

    def only_moves(self) -> bool:
        return self.value == 0

    def shape(self, x: Shape) -> Shape:
        require(len(self.widths) == len(x), "it needs a pair of widths for each axis")
        require(min(map(min, self.widths)) >= 0, "a width is negative")
        require(self.mode == "constant" or self.value == 0, f"the mode {self.mode} takes no value")
        return tuple(size + before + after for size, (before, after) in zip(x, self.widths, strict=True))

    def evaluate(self, x: Array) -> Any:
        return self._padded(x, self.widths, self.value)

    def lower(self, work: Lowering, x: Operand) -> Operand:
        inner = [size if any(pair) else 1 for size, pair in zip(x.shape, self.widths, strict=True)]
        for axis, pair in enumerate(self.widths):
            x = x.taken(axis, self._padded(np.arange(x.shape[axis]), pair, -1))
        if self.value == 0:
            return x
        border = work.constant("border", self._padded(np.zeros(inner), self.widths, self.value))
        return work.apply("fill", "add", x, border)

    def _padded(self, x: Array, widths: Any, value: float) -> Array:
        is_constant = self.mode == "constant"
        return np.pad(x, widths, constant_values=value) if is_constant else np.pad(x, widths, self.mode)
