"""Ranks the ways to cut a matrix product into rows x columns x inner parts, by the chip's cycle formulas."""

from typing import Any, NamedTuple

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.geometry import enumerate_runs
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, PHASE
from ipubuild.ipu.compiler.remembering import remembered

Grid = tuple[int, ...]
_KEPT = 5


class Price(NamedTuple):
    """What a product takes on one grid. See the methods of Problem."""

    held: int
    cycles: int
    operand_cycles: tuple[int, int]
    shares_right: bool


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
        return list(_ranked(self, tiles, budget, with_sum))

    @remembered
    def price(self, grid: Grid) -> Price:
        left, right, is_right = self.operand_cycles(parts := np.array(grid))
        return Price(int(self.held(parts)), int(self.cycles(parts)), (int(left), int(right)), bool(is_right))

    def cycles(self, grids: Any) -> Any:
        """From the sending of its operands to the sending of its sum."""
        rows, columns, panels = self._largest_part(grids)
        compute = cycles.gemm(rows, 16 * columns, panels * panel_width(self.precision), self.precision)
        piece = ceil_div(rows * columns * PANEL_BYTES, parts := grids[2])
        gathering = PHASE + parts * np.maximum(piece // WORD, SMALLEST_PRICE)
        summing = gathering + cycles.partial_sum(piece // 2, parts)
        left, right, _ = self.operand_cycles(grids)
        return left + right + compute + (parts > 1) * summing + piece // WORD

    def operand_cycles(self, grids: Any) -> tuple[Any, Any, Any]:
        """Those of receiving the left operand and the right, and whether partners share the right."""
        rows, columns, panels = self._largest_part(grids)
        left, right = rows * panels * (PANEL_BYTES // WORD), 16 * columns * panels * (PANEL_BYTES // WORD)
        right *= WORD * right > self.allowance
        saved_left = left // 2 * ((rows >= PAIRABLE_ROWS) & (grids[1] & 1 == 0))
        saved_right = right // 2 * (grids[0] & 1 == 0)
        is_right = saved_right > saved_left
        return left - saved_left * ~is_right, right - saved_right * is_right, is_right

    def held(self, grids: Any) -> Any:
        """The most bytes that a tile holds: both operands and the result, or the result and the partials."""
        rows, columns, panels = self._largest_part(grids)
        operands, out = (rows + 16 * columns) * panels * PANEL_BYTES, rows * columns * PANEL_BYTES
        return np.maximum(operands, out * (grids[2] > 1)) + out

    def _largest_part(self, grid: Any) -> list[Any]:
        """Its size along each axis, in that axis's units."""
        return [ceil_div(units, parts) for units, parts in zip(self.units, grid, strict=True)]


@remembered
def _ranked(problem: Problem, tiles: int, budget: int, with_sum: bool) -> tuple[Grid, ...]:
    grids = np.ones((0, 1), np.int64)
    for units in problem.units:
        useful = useful_parts(units, tiles)
        spare = tiles // problem.groups // grids.prod(axis=0)
        parent, nth = enumerate_runs(np.searchsorted(useful, spare, "right"))
        grids = np.vstack([grids[:, parent], useful[nth]])
    excess, unsummed = np.maximum(0, problem.held(grids) - budget), with_sum & (grids[2] == 1)
    ranks = (unsummed * (1 << 62)) + (np.minimum(excess, 1 << 28) << 32) + problem.cycles(grids)
    kept = np.flatnonzero(ranks <= np.partition(ranks, last := min(_KEPT, len(ranks)) - 1)[last])
    best = kept[np.lexsort([grids[:, kept].prod(axis=0), ranks[kept]])[:_KEPT]]
    return tuple(map(tuple, grids[:, best].T.tolist()))


@remembered
def useful_parts(units: int, tiles: int) -> Ints:
    """The counts that make the largest part smaller, each with the next even one, which can be paired."""
    parts = np.arange(1, min(units, tiles) + 1)
    smaller = np.diff(ceil_div(units, parts), prepend=0) != 0
    useful: Ints = parts[smaller | (np.roll(smaller, 1) & (parts % 2 == 0))]
    return useful
