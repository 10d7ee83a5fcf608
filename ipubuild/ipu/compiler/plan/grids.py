"""Ranks the ways to cut a matrix product into rows x columns x inner parts, by the chip's cycle formulas."""

from typing import Any

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.chip.exchange import BARRIER
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.geometry import enumerate_runs

Grid = tuple[int, ...]
_KEPT = 5


@frozen
class Problem:
    """`groups` products of [rows, inner] and [columns, inner]."""

    groups: int
    rows: int
    columns: int
    inner: int
    precision: Precision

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
        operands, out = self._bytes(grids)
        received = operands - np.maximum(*self.saved_by_pairing(grids))
        compute = cycles.gemm(rows, 16 * columns, panels * panel_width(self.precision), self.precision)
        piece = ceil_div(out, grids[2])
        summing = BARRIER + out // WORD + cycles.partial_sum(piece // 2, grids[2])
        return received // WORD + compute + (grids[2] > 1) * summing + piece // WORD

    def held(self, grid: Any) -> Any:
        """The most bytes that a tile holds: both operands and the result, or the result and the partials."""
        operands, out = self._bytes(grid)
        return np.maximum(operands, out * (grid[2] > 1)) + out

    def saved_by_pairing(self, grid: Ints) -> tuple[Ints, Ints]:
        """The bytes whose time a tile saves if partners share the left operand, or else the right."""
        rows, columns, panels = self._largest_part(grid)
        half = panels * PANEL_BYTES // 2
        return rows * half * (grid[1] % 2 == 0), 16 * columns * half * (grid[0] % 2 == 0)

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
