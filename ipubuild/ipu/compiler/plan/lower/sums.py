"""The distributed sum that follows a product whose inner axis is cut."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.spreading import cheapest
from ipubuild.ipu.compiler.plan.lower.views import View
from ipubuild.ipu.compiler.plan.prices import (
    PHASE,
    Shard,
    largest_shard,
    regrouping,
    sending_on,
)
from ipubuild.ipu.compiler.remembering import remembered


@frozen(eq=False)
class Sum:
    """`partials` has `count` matrices for each group. An elementwise reader may add them up itself."""

    work: Work
    partials: str
    count: int

    @cached_property
    def blocks(self) -> Layout:
        layout = self.work.draft.values[self.partials].layout
        return evolve(layout, groups=layout.groups // self.count)

    @cached_property
    def alone(self) -> Deferred:
        """The sum as a kernel of its own."""
        return Deferred(self._costs, lambda _: self._write())

    def stacked(self, work: Work, layout: Layout) -> str:
        """Brings each shard's partials together, one after another."""
        stacks = evolve(layout, groups=layout.groups * self.count, stack=self.count)
        return work.copy(work.draft.view(self.partials), stacks)

    @cached_property
    def _pieces(self) -> Layout:
        work, blocks = self.work, self.blocks
        tiles = min(work.tiles, work.draft.sum_tiles.get((work / "sum").site, work.tiles))
        return _pieces(blocks, self.count, max(blocks.groups, tiles))

    def _costs(self, grids: Sequence[Grid]) -> Ints:
        piece, shards = largest_shard(self._pieces), self.work.shards_of(grids, *self.blocks.shape[1:])
        costs: Ints = _cycles(self.blocks, self.count, piece) + PHASE + regrouping(piece, shards)
        return costs

    def _write(self) -> View:
        work, arguments = self.work, {"count": self.count}
        stacked = self.stacked(work / "partials", self._pieces)
        total = (work / "sum").compute(kernels.SUM, [stacked], self._pieces, arguments=arguments)
        return work.draft.view(total)


@remembered
def _pieces(blocks: Layout, count: int, tiles: int) -> Layout:
    """Where to add them up. The sum's reader will have it sent on."""
    groups, rows, columns = blocks.shape
    cut = blocks if blocks.owners <= tiles else Layout((0, rows), (0, columns), groups)
    return cheapest(cut, tiles, lambda piece: _cycles(blocks, count, piece) + sending_on(piece))


@remembered
def _cycles(blocks: Layout, count: int, piece: Shard) -> Any:
    return PHASE + regrouping(largest_shard(blocks), piece, count) + cycles.partial_sum(piece.size, count)
