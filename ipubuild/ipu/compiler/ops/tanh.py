"""The hyperbolic tangent."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Tanh(Elementwise):
    expression = "hyperbolic_tangent(x)"
    numerics = "bounded"

    def evaluate(self, x: Array) -> Any:
        return np.tanh(x)
