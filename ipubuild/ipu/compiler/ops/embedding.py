"""The rows of `table[count, width]` at integer indices."""

from typing import Any

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.ops._base import Array, Operator, require
from ipubuild.ipu.compiler.ops._lowering import Lowering, Operand, Shape

_MOST_ROWS = 2**24  # FP32 holds indices up to here.


@frozen
class Embedding(Operator):
    purposes = "table", "index"

    def shape(self, table: Shape, indices: Shape) -> Shape:
        require(len(table) == 2, "the table must be [count, width]")
        require(table[0] <= _MOST_ROWS, f"the table has more than {_MOST_ROWS:,} rows")
        return (*indices, table[1])

    def evaluate(self, table: Array, indices: Array) -> Any:
        if len(outside := indices[(indices < 0) | (indices >= len(table))]):
            raise BuildError(
                f"an index is {outside[0]:.0f}, and the table has the rows 0 to {len(table) - 1}."
            )
        return table[indices.astype(int)]

    def lower(self, work: Lowering, table: Operand, indices: Operand) -> Operand:
        return work.lookup(table, indices)
