"""e to the power x."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Exp(Elementwise):
    expression = "natural_exp(x)"

    def evaluate(self, x: Array) -> Any:
        return np.exp(x)
