"""A kernel that runs on each shard of a matrix, and what it would cost on each grid."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.calls import MATRIX, PARTIALS, Kernel
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.forms import Form
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import View
from ipubuild.ipu.compiler.plan.prices import PHASE, Shard, largest_shard, regrouping


@frozen
class Reading:
    """An operand, and the site of its copy."""

    work: Work
    source: View | Deferred | Sum
    extent: str

    def view(self, wish: Wish | None = None) -> View:
        assert not isinstance(self.source, Sum)
        return self.source.view(wish) if isinstance(self.source, Deferred) else self.source

    @property
    def precision(self) -> Precision:
        if isinstance(self.source, View):
            return self.work.draft.precision_of(self.source)
        return self.source.precision if isinstance(self.source, Deferred) else "fp16"

    def present(self) -> Layout | None:
        """Its layout, if it is already the whole of a value that is no weight."""
        view = self.source.written if isinstance(self.source, Deferred) else self.source
        return self.work.draft.layout_of(view) if isinstance(view, View) else None


@frozen
class Call:
    """A ROW or an ELEMENT has one for each of `groups` equal runs of rows. `precision` is the result's."""

    work: Work
    kernel: Kernel
    shape: tuple[int, ...]
    readings: Sequence[Reading]
    arguments: Mapping[str, float]
    groups: int = 1
    precision: Precision = "fp16"

    @cached_property
    def fp32_operands(self) -> list[str]:
        precisions = [*(reading.precision for reading in self.readings), self.precision]
        return [name for name, each in zip(self.kernel.operands, precisions, strict=True) if each == "fp32"]

    @cached_property
    def form(self) -> Form:
        draft, extents = self.work.draft, tuple(reading.extent for reading in self.readings)
        partials = (largest_shard(self.sum.blocks), self.sum.count) if self.sum else (None, 1)
        room = self.work.tiles, draft.grain, draft.setting.allowance
        return Form(
            self.kernel, extents, tuple(self.fp32_operands), self.precision, self.sizes, *room, *partials
        )

    @property
    def sizes(self) -> tuple[int, int]:
        """The rows of a group, and the columns."""
        return math.prod(self.shape[:-1]) // self.groups, self.shape[-1]

    @cached_property
    def sum(self) -> Sum | None:
        """The one that it does itself."""
        return next((each.source for each in self.readings if isinstance(each.source, Sum)), None)

    def having(self, *extents: str) -> list[Reading]:
        return [reading for reading in self.readings if reading.extent in extents]

    def layout(self, grid: Grid) -> Layout:
        """That of an operand which is on this grid already, if there is one."""
        present = (reading.present() for reading in self.having(MATRIX))
        shape = self.groups, *self.sizes
        there = (
            each for each in present if each and (each.grid, each.shape, each.replicas) == (grid, shape, 1)
        )
        return next(there, None) or self.work.on_grid(grid, *self.sizes, self.groups)

    def cycles(self, grids: Sequence[Grid]) -> Ints:
        """Those of its calls, and of making and bringing its operands."""
        total, moves = self.form.cycles(grids), np.zeros(len(grids), bool)
        for reading in self.having(MATRIX, PARTIALS):
            if isinstance(reading.source, Deferred) and not reading.source.written:
                total = total + reading.source.costs(grids)
            else:
                moving = ~self._stays(reading, grids)
                total, moves = total + moving * self._moving(reading, self.form.shards(grids)), moves | moving
        cycles: Ints = total + PHASE * moves
        return cycles

    def _stays(self, reading: Reading, grids: Sequence[Grid]) -> Ints:
        layout = reading.present()
        is_on_grid = layout and layout == self.layout(layout.grid)
        own = layout.grid if layout and is_on_grid else None
        return np.array([grid == own for grid in grids])

    def _moving(self, reading: Reading, shard: Shard) -> Ints:
        if isinstance(reading.source, Sum):
            gathering: Ints = regrouping(largest_shard(reading.source.blocks), shard, reading.source.count)
            return gathering
        value = reading.work.draft.values.get(reading.view().sources[0])
        source = largest_shard(value.layout) if value else shard
        moving: Ints = regrouping(
            source if reading.view().whole else source._replace(parts=0), shard, precision=reading.precision
        )
        return moving
