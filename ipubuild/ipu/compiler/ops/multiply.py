"""x times y."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Multiply(Elementwise):
    expression = "x * y"
    priced_as = ("add",)
    numerics = "growing"

    def evaluate(self, x: Array, y: Array) -> Any:
        return x * y
