"""What an operator can ask of the planner."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from attrs import frozen
from numpy.typing import ArrayLike

from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.formats import Precision

Shape = tuple[int, ...]
Measured = Literal["add", "gelu", "bias_gelu"]


@frozen
class Expression:
    text: str
    priced_as: tuple[Measured, ...]


class Operand(Protocol):
    """An array. Its methods move no data until a kernel needs it, and on weights they are folded."""

    @property
    def shape(self) -> Shape: ...

    @property
    def is_weight(self) -> bool:
        """Whether it depends only on parameters and constants."""

    @property
    def precision(self) -> Precision: ...

    @property
    def row_axis(self) -> int:
        """The axis along which the device's rows lie at present. To change it takes a transpose."""

    def in_rows_along(self, axis: int) -> "Operand": ...
    def transposed(self, *axes: int) -> "Operand": ...
    def reshaped(self, *shape: int) -> "Operand": ...
    def broadcast(self, *shape: int) -> "Operand": ...

    def taken(self, axis: int, indices: ArrayLike) -> "Operand":
        """As numpy's take, except that the index -1 gives zeros."""


class Lowering(Protocol):
    """It writes the steps of one operator."""

    def apply(self, role: str, op: str, *operands: Operand, **attributes: Any) -> Operand:
        """Another operator, as a part of this one. `role` names its sites."""

    def constant(self, role: str, values: ArrayLike) -> Operand: ...
    def joined(self, parts: Sequence[Operand], axis: int) -> Operand: ...

    def elementwise(self, expression: Expression, operands: Mapping[str, Operand]) -> Operand:
        """A generated kernel, which may be fused with its neighbours."""

    def rowwise(self, kernel: Kernel, *operands: Operand, **arguments: float) -> Operand:
        """Calls a kernel on every shard. What it reads is a MATRIX, ROW or COLUMN, and the first a MATRIX.

        It writes a MATRIX or a COLUMN.
        """

    def reduced(self, x: Operand, *, maximum: bool = False, multiplier: float = 1) -> Operand:
        """The sum or the maximum along the first axis, which is removed, times `multiplier`."""

    def product(self, left: Operand, right: Operand, *, prefer_fp8: bool) -> Operand:
        """`left[..., K]` times the transpose of `right[C, K]`. Or they are [G, R, K] and [G, C, K]."""

    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        scale: float,
        causal: bool,
        mask: Operand | None,
        padding: Operand | None,
    ) -> Operand:
        """Each has a matrix for each head. That of `padding` has one row, and so may that of `mask`.

        If the rows of `v` lie along its keys, it may have further ones, to fill their last panel.
        """

    def lookup(self, table: Operand, indices: Operand) -> Operand:
        """The table's rows, as the host finds them."""

    def window(self, x: Operand, axis: int, size: int) -> Operand:
        """The last run's result without its first element along `axis`, and then `x`."""
