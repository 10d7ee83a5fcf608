"""Divides the last axis by its root mean square, and applies a gain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.calls import MATRIX, ROW, SIZES, Kernel, Source
from ipubuild.ipu.compiler.ops._base import Array, Operator, Purpose, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape

KERNEL = Kernel(
    "rmsnorm",
    reads={"x": MATRIX, "gain": ROW},
    writes={"out": MATRIX},
    arguments=SIZES | {"epsilon": "float"},
    cycles="layernorm(rows, padded(columns))",
    kind="norm",
    whole_rows=True,
    uses_statistics=True,
    keeps_padding=True,
    source=Source("rmsnorm.c"),
)


@frozen
class RmsNorm(Operator):
    epsilon: float = 1e-6

    def purposes(self) -> Sequence[Purpose]:
        return "value", "gain"

    def shape(self, x: Shape, gain: Shape) -> Shape:
        require(gain == x[-1:], f"the gain must be [{x[-1]}]")
        require(self.epsilon >= 0, "epsilon is negative")
        return x

    def evaluate(self, x: Array, gain: Array) -> Any:
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self.epsilon) * gain

    def lower(self, work: Lowering, x: Operand, gain: Operand) -> Operand:
        return work.rowwise(KERNEL, x, gain, epsilon=self.epsilon)
