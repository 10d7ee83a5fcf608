"""Normalises the last axis to a mean of 0 and a variance of 1, and applies a gain and a bias."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.compiler.ops._base import Array, Operator, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class LayerNorm(Operator):
    epsilon: float = 1e-5

    purposes = "value", "gain"
    numerics = "bounded"

    def shape(self, x: Shape, gain: Shape, bias: Shape) -> Shape:
        require(gain == bias == x[-1:], f"the gain and the bias must be [{x[-1]}]")
        require(self.epsilon >= 0, "epsilon is negative")
        return x

    def evaluate(self, x: Array, gain: Array, bias: Array) -> Any:
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + self.epsilon) * gain + bias

    def lower(self, work: Lowering, x: Operand, gain: Operand, bias: Operand) -> Operand:
        return work.rowwise(kernels.LAYERNORM, x, gain, bias, epsilon=self.epsilon)
