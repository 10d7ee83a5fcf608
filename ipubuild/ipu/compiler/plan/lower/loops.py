"""A Repeat's variables. Each lies in the grid that its first reader wants, and otherwise in whole rows."""

import math
from collections.abc import Sequence

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import WORD, Ints
from ipubuild.ipu.compiler.mid.ir import Step
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.arrays import Operand, Pending, moved_last
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.views import View, view_of


def variable(work: Work, initial: Operand, before: list[Step]) -> Pending:
    """Its first value is copied in by steps that are added to `before`."""
    shape = moved_last(initial.shape, initial.row_axis)
    sizes = math.prod(shape[:-1]), shape[-1]

    def costs(grids: Sequence[Grid]) -> Ints:
        """Its yield is not planned yet, and is taken to be an add of something that has to be sent."""
        rows, columns, _ = work.shards_of(grids, *sizes)
        making: Ints = cycles.add(rows, columns, 0) + 2 * rows * columns // WORD
        return making

    def write(wish: Wish) -> View:
        layout = work.rows_of(*sizes)
        if grids := [grid for grid in wish if math.prod(grid) <= work.tiles]:
            layout = work.on_grid(grids[(costs(grids) + [wish[grid] for grid in grids]).argmin()], *sizes)
        with work.draft.outside(before):
            return view_of(work.copy(initial.stored({layout.grid: 0}).view, layout), shape)

    return Pending(initial.shape, initial.row_axis, Deferred(costs, write))
