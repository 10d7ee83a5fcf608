"""The cosine. From 2^40 on, the device gives NaN."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Cos(Elementwise):
    expression = "sine(x, 0.5)"
    priced_as = ("gelu", "gelu")

    def evaluate(self, x: Array) -> Any:
        return np.cos(x)
