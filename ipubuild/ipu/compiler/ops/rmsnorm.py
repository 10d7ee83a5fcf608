"""Divides the last axis by its root mean square, and applies a gain."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.compiler.ops._base import Array, Operator, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class RmsNorm(Operator):
    epsilon: float = 1e-6

    purposes = "value", "gain"
    numerics = "bounded"

    def shape(self, x: Shape, gain: Shape) -> Shape:
        require(gain == x[-1:], f"the gain must be [{x[-1]}]")
        require(self.epsilon >= 0, "epsilon is negative")
        return x

    def evaluate(self, x: Array, gain: Array) -> Any:
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self.epsilon) * gain

    def lower(self, work: Lowering, x: Operand, gain: Operand) -> Operand:
        return work.rowwise(kernels.RMSNORM, x, gain, epsilon=self.epsilon)
