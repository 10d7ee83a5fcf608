"""GELU of x plus a bias. The planner puts it in place of the two, as it has a measured price of its own."""

from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.ops import gelu
from ipubuild.ipu.compiler.ops._base import Array, Elementwise
from ipubuild.ipu.compiler.ops._lowering import Expression, Lowering, Measured, Operand


@frozen
class BiasGelu(Elementwise):
    exact: bool = False
    numerics = "steady"

    def evaluate(self, x: Array, bias: Array) -> Any:
        return gelu.Gelu(self.exact).evaluate(x + bias)

    def lower(self, work: Lowering, *operands: Operand) -> Operand:
        x, bias = operands
        text = "exact_gelu(x + bias)" if self.exact else "tanh_gelu(x + bias)"
        is_as_measured = {*bias.shape[:-1]} <= {1} and x.row_axis == len(x.shape) - 1
        priced_as: tuple[Measured, ...] = ("bias_gelu",) if is_as_measured else ("add", "gelu")
        return work.elementwise(Expression(text, priced_as), {"x": x, "bias": bias})
