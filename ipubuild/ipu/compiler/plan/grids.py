"""Ranks the ways to cut a matrix product into rows x columns x inner parts, by the chip's cycle formulas."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.geometry import enumerate_runs
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, PHASE

Grid = tuple[int, ...]
_KEPT = 5


@frozen
class Problem:
    """`groups` products of [rows, inner] and [columns, inner].

    A right operand of no more than `allowance` bytes on a tile is taken to be there already.
    """

    groups: int
    rows: int
    columns: int
    inner: int
    precision: Precision
    allowance: int = 0

    @property
    def units(self) -> tuple[int, int, int]:
        """The most parts that each axis can have."""
        return self.rows, ceil_div(self.columns, 16), ceil_div(self.inner, panel_width(self.precision))

    def ranked(self, tiles: int, budget: int, with_sum: bool = False) -> list[Grid]:
        """The fastest grids that keep within `budget` bytes a tile, or else those that come nearest.

        `with_sum` puts first those that cut the inner axis.
        """
        grids = np.ones((0, 1), np.int64)
        for units in self.units:
            useful = useful_parts(units, tiles)
            spare = tiles // self.groups // grids.prod(axis=0)
            parent, nth = enumerate_runs(np.searchsorted(useful, spare, "right"))
            grids = np.vstack([grids[:, parent], useful[nth]])
        excess = np.maximum(0, self.held(grids) - budget)
        best = np.lexsort([grids.prod(axis=0), self.cycles(grids), excess, with_sum & (grids[2] == 1)])[
            :_KEPT
        ]
        return [tuple(grid) for grid in grids[:, best].T.tolist()]

    def cycles(self, grids: Any) -> Any:
        """From the sending of its operands to the sending of its sum."""
        rows, columns, panels = self._largest_part(grids)
        compute = cycles.gemm(rows, 16 * columns, panels * panel_width(self.precision), self.precision)
        out, parts = self._bytes(grids)[1], grids[2]
        piece = ceil_div(out, parts)
        summing = (
            PHASE + parts * np.maximum(piece // WORD, SMALLEST_PRICE) + cycles.partial_sum(piece // 2, parts)
        )
        return sum(self.operand_cycles(grids)) + compute + (parts > 1) * summing + piece // WORD

    def operand_cycles(self, grids: Any) -> tuple[Any, Any]:
        """Those of receiving the left operand, and the right."""
        (left, right), (saved_left, saved_right) = self._words(grids), self._saved_by_pairing(grids)
        is_right = self.pairs_right(grids)
        return left - saved_left * ~is_right, right - saved_right * is_right

    def pairs_right(self, grids: Any) -> Any:
        """Whether partners had better share the right operand than the left."""
        left, right = self._saved_by_pairing(grids)
        return right > left

    def held(self, grid: Any) -> Any:
        """The most bytes that a tile holds: both operands and the result, or the result and the partials."""
        operands, out = self._bytes(grid)
        return np.maximum(operands, out * (grid[2] > 1)) + out

    def _saved_by_pairing(self, grid: Any) -> tuple[Any, Any]:
        left, right = self._words(grid)
        is_tall = self._largest_part(grid)[0] >= PAIRABLE_ROWS
        return left // 2 * (is_tall & (grid[1] % 2 == 0)), right // 2 * (grid[0] % 2 == 0)

    def _words(self, grid: Any) -> tuple[Any, Any]:
        """Those of each operand that a tile receives."""
        rows, columns, panels = self._largest_part(grid)
        left, right = rows * panels * PANEL_BYTES, 16 * columns * panels * PANEL_BYTES
        return left // WORD, right // WORD * (right > self.allowance)

    def _bytes(self, grid: Any) -> tuple[Any, Any]:
        """Those of both operands on a tile, and those of the result."""
        rows, columns, panels = self._largest_part(grid)
        return (rows + 16 * columns) * panels * PANEL_BYTES, rows * columns * PANEL_BYTES

    def _largest_part(self, grid: Any) -> list[Any]:
        """Its size along each axis, in that axis's units."""
        return [ceil_div(units, parts) for units, parts in zip(self.units, grid, strict=True)]


def useful_parts(units: int, tiles: int) -> Ints:
    """The counts that make the largest part smaller, each with the next even one, which can be paired."""
    parts = np.arange(1, min(units, tiles) + 1)
    smaller = np.diff(ceil_div(units, parts), prepend=0) != 0
    useful: Ints = parts[smaller | (np.roll(smaller, 1) & (parts % 2 == 0))]
    return useful
