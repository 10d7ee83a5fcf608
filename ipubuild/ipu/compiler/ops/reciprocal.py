"""One over x."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Reciprocal(Elementwise):
    expression = "1 / x"

    def evaluate(self, x: Array) -> Any:
        return 1 / x
