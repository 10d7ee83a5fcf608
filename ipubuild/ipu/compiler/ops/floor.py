"""The largest whole number that is not above x."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Floor(Elementwise):
    expression = "rounded_down(x)"
    priced_as = ("add", "add")

    def evaluate(self, x: Array) -> Any:
        return np.floor(x)
