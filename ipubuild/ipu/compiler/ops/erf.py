"""The error function."""

import math
from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Erf(Elementwise):
    expression = "error_function(x)"
    numerics = "bounded"

    def evaluate(self, x: Array) -> Any:
        return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
