"""log(1 + e^(beta x)) / beta."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Softplus(Elementwise):
    beta: float = 1.0

    expression = "(maximum(beta * x, splat(0)) + log_one_plus(natural_exp(-absolute(beta * x)))) / beta"
    priced_as = ("gelu", "gelu")
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return np.logaddexp(0, self.beta * x) / self.beta
