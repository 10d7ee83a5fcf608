"""The sum of x and y."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Add(Elementwise):
    expression = "x + y"
    priced_as = ("add",)
    numerics = "steady"

    def evaluate(self, x: Array, y: Array) -> Any:
        return x + y
