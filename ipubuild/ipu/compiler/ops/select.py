"""x where the condition is not zero, and elsewhere y."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Select(Elementwise):
    expression = "choose(condition != 0, x, y)"
    priced_as = ("add", "add")
    numerics = "steady"

    def evaluate(self, condition: Array, x: Array, y: Array) -> Any:
        return np.where(condition != 0, x, y)
