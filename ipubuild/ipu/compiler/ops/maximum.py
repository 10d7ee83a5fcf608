"""The larger of x and y, or NaN if either is."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Maximum(Elementwise):
    expression = "maximum(x, y)"
    priced_as = ("add",)
    numerics = "steady"

    def evaluate(self, x: Array, y: Array) -> Any:
        return np.maximum(x, y)
