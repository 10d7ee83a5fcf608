"""x over y."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Divide(Elementwise):
    expression = "x / y"

    def evaluate(self, x: Array, y: Array) -> Any:
        return x / y
