"""`x[..., K]` times the transpose of `weight[C, K]`."""

import math
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Multiply, Operator, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape


@frozen
class Gemm(Operator):
    fp16: bool = False  # This keeps it out of FP8 in an FP8 build.
    multiplies = True
    purposes = "value", "matrix"

    def scaled(self) -> Sequence[str]:
        return [] if self.fp16 else [""]

    def shape(self, x: Shape, weight: Shape) -> Shape:
        require(weight[1:] == x[-1:], f"the weight must be [columns, {x[-1]}]")
        return (*x[:-1], weight[0])

    def macs(self, x: Shape, weight: Shape) -> int:
        return math.prod(x) * weight[0]

    def evaluate(self, x: Array, weight: Array, *, multiply: Multiply) -> Any:
        return multiply("", x.reshape(-1, x.shape[-1]), weight.T).reshape(*x.shape[:-1], -1)

    def lower(self, work: Lowering, x: Operand, weight: Operand) -> Operand:
        return work.product(x, weight, prefer_fp8=not self.fp16)
