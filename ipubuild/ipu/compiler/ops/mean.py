"""The mean along axes."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._reduction import Reduction


@frozen
class Mean(Reduction):
    kind = "mean"
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return x.mean(self.axes, float, keepdims=True).reshape(self.shape(x.shape))
