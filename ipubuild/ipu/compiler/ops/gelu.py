"""GELU, in its exact or its tanh form."""

import math
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops import erf
from ipubuild.ipu.compiler.ops._base import Array, Elementwise
from ipubuild.ipu.compiler.ops._lowering import Expression, Lowering, Operand


@frozen
class Gelu(Elementwise):
    exact: bool = False
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        if self.exact:
            return x / 2 * (1 + erf.Erf().evaluate(x / math.sqrt(2)))
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def lower(self, work: Lowering, *operands: Operand) -> Operand:
        text = "exact_gelu(x)" if self.exact else "tanh_gelu(x)"
        return work.elementwise(Expression(text, ("gelu",)), {"x": operands[0]})
