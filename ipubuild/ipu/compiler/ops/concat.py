"""Joins arrays along one axis."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Movement, require, resized
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Concat(Movement):
    axis: int

    def shape(self, *parts: Shape) -> Shape:
        require(parts, "it needs at least one part")
        require(len({resized(part, self.axis, 0) for part in parts}) == 1, "they differ on another axis")
        return resized(parts[0], self.axis, sum(part[self.axis] for part in parts))

    def evaluate(self, *parts: Array) -> Any:
        return np.concatenate(parts, self.axis)

    def lower(self, work: Lowering, *parts: Operand) -> Operand:
        return work.joined(parts, self.axis)
