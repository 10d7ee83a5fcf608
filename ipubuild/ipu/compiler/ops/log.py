"""The natural logarithm."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Log(Elementwise):
    expression = "natural_log(x)"

    def evaluate(self, x: Array) -> Any:
        return np.log(x)
