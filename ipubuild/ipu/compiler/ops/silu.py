"""x times its sigmoid."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Silu(Elementwise):
    expression = "x * sigmoid(x)"
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return x / (1 + np.exp(-x))
