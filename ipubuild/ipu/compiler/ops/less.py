"""One where x is below y, and elsewhere zero."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops._base import Array, Elementwise


@frozen
class Less(Elementwise):
    expression = "choose(x < y, splat(1), splat(0))"
    priced_as = ("add", "add")

    def evaluate(self, x: Array, y: Array) -> Any:
        return (x < y).astype(x.dtype)
