"""The larger of x and zero."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Relu(Elementwise):
    expression = "maximum(x, splat(0))"
    priced_as = ("add",)
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return np.maximum(x, 0)
