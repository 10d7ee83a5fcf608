"""The sine. From 2^40 on, the device gives NaN."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Sin(Elementwise):
    expression = "sine(x, 0)"
    priced_as = ("gelu", "gelu")

    def evaluate(self, x: Array) -> Any:
        return np.sin(x)
