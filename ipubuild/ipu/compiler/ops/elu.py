"""x where it is above zero, and elsewhere alpha (e^x - 1)."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Elu(Elementwise):
    alpha: float = 1.0

    expression = "choose(x > 0, x, alpha * choose(x > -0.01f, x + x * x / 2, natural_exp(x) - 1))"
    priced_as = ("gelu", "add", "add")
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))
