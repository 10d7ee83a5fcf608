"""The maximum along axes."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._reduction import Reduction


@frozen
class Max(Reduction):
    kind = "max"
    numerics = "steady"

    def evaluate(self, x: Array) -> Any:
        return x.max(self.axes, keepdims=True).reshape(self.shape(x.shape))
