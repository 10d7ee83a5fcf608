"""The logistic function."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Sigmoid(Elementwise):
    expression = "sigmoid(x)"
    numerics = "growing"

    def evaluate(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))
