"""The square root."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Sqrt(Elementwise):
    expression = "square_root(x)"

    def evaluate(self, x: Array) -> Any:
        return np.sqrt(x)
