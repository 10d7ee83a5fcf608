"""The sum along axes."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array
from ipubuild.ipu.compiler.ops._reduction import Reduction


@frozen
class Sum(Reduction):
    kind = "sum"
    numerics = "growing"

    def evaluate(self, x: Array) -> Any:
        return x.sum(self.axes, float, keepdims=True).reshape(self.shape(x.shape))
