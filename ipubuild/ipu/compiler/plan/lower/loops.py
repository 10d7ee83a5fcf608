"""A Repeat's variables. Each lies in the grid that its first reader wants, and otherwise in whole rows."""

import math
from collections.abc import Sequence

import numpy as np

from ipubuild.ipu.chip import cycles
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.compiler.mid.ir import Step
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.arrays import Operand, Pending, moved_last
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import PHASE, regrouping, sending_on

_USUAL_PARTIALS = 4


def variable(work: Work, initial: Operand, before: list[Step], is_summed: bool) -> Pending:
    """Its first value is copied in by steps that are added to `before`.

    Its yield is not planned yet, and is taken to be an add of something that has to be sent. If it
    `is_summed`, that is a product's partials, which come most cheaply to tall shards.
    """
    shape = moved_last(initial.shape, initial.row_axis)
    sizes = math.prod(shape[:-1]), shape[-1]
    across = min(work.tiles, ceil_div(sizes[1], work.draft.grain))
    tall = min(sizes[0], work.tiles // across), across

    def making(grids: Sequence[Grid]) -> Ints:
        shards = work.shards_of(grids, *sizes)
        sent = _USUAL_PARTIALS * sending_on(shards) if is_summed else 2 * shards.size // WORD
        total: Ints = cycles.add(shards.rows, shards.columns, 0) + sent
        return total

    def by_way_of_tall(grids: Sequence[Grid]) -> Ints:
        moving = regrouping(work.shards_of([tall], *sizes), work.shards_of(grids, *sizes))
        total: Ints = making([tall]) + PHASE + moving
        return total

    def write(wish: Wish | None) -> View:
        layout = work.rows_of(*sizes, initial.precision)
        if wish and (grids := [grid for grid in wish if math.prod(grid) <= work.tiles]):
            reading = np.array([wish[grid] for grid in grids])
            there, moved = making(grids) + reading, by_way_of_tall(grids) + reading
            layout = work.on_grid(tall if moved.min() < there.min() else grids[there.argmin()], *sizes)
        with work.draft.outside(before):
            return view_of(work.copy(initial.stored({layout.grid: 0}).view, layout), shape)

    deferred = Deferred(
        lambda grids: np.minimum(making(grids), by_way_of_tall(grids)), write, initial.precision
    )
    return Pending(initial.shape, initial.row_axis, deferred)
