"""x to the power y. A negative x needs a whole y."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Power(Elementwise):
    expression = "power(x, y)"
    priced_as = ("gelu", "gelu")

    def evaluate(self, x: Array, y: Array) -> Any:
        return np.power(x, y)
