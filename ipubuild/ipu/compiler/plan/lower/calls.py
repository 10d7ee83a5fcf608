"""A kernel that runs on each shard of a matrix, and what it would cost on each grid."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from attrs import frozen

from ipubuild.core.errors import prefixed
from ipubuild.ipu.chip import formulas, kernels
from ipubuild.ipu.chip.calls import COLUMN, DOWN, ELEMENT, MATRIX, PARTIALS, ROW, TILED, Kernel
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import BYTES, PANEL_BYTES, Precision
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import View
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, PHASE, Shard, lane, largest_shard, regrouping

_LARGEST_KEPT = 4096  # Bytes on a tile. A tiled row that takes more is not expected to stay resident.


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

    def whole(self) -> Kernel:
        """The kernel, for the precisions that its operands have."""
        return kernels.in_fp32(self.kernel, self.fp32_operands)

    def in_parts(self) -> tuple[Kernel, Kernel]:
        measure, merge = kernels.in_parts(self.kernel)
        measured = ["x"] * (self.readings[0].precision == "fp32")
        return kernels.in_fp32(measure, measured), kernels.in_fp32(merge, self.fp32_operands)

    @property
    def sizes(self) -> tuple[int, int]:
        """The rows of a group, and the columns."""
        return math.prod(self.shape[:-1]) // self.groups, self.shape[-1]

    @property
    def sum(self) -> Sum | None:
        """The one that it does itself."""
        return next((each.source for each in self.readings if isinstance(each.source, Sum)), None)

    def having(self, *extents: str) -> list[Reading]:
        return [reading for reading in self.readings if reading.extent in extents]

    def shards(self, grids: Sequence[Grid]) -> Shard:
        return self.work.shards_of(grids, *self.sizes)

    def layout(self, grid: Grid) -> Layout:
        """That of an operand which is on this grid already, if there is one."""
        present = (reading.present() for reading in self.having(MATRIX))
        shape = self.groups, *self.sizes
        there = (
            each for each in present if each and (each.grid, each.shape, each.replicas) == (grid, shape, 1)
        )
        return next(there, None) or self.work.on_grid(grid, *self.sizes, self.groups)

    def held(self, grids: Sequence[Grid]) -> Ints:
        """The bytes that a tile holds."""
        shard, matrices = self.shards(grids), len(self.having(MATRIX, TILED))
        if not self.sum:
            return self._bytes(shard, matrices + 1)
        rows, columns, _ = largest_shard(self.sum.blocks)  # The partials are sent before the result is made.
        beside = np.maximum(2 * rows * columns, 2 * shard.size)
        held: Ints = self._bytes(shard, matrices + self.sum.count) + beside
        return held

    def cycles(self, grids: Sequence[Grid]) -> Ints:
        """Those of its calls, and of making and bringing its operands."""
        rows, columns, _ = shard = self.shards(grids)
        down, across = np.array(grids).T
        total, moves = self._calls(self.whole(), shard), np.zeros(len(grids), bool)
        if self.kernel.whole_rows and across.max() > 1:
            parts = [self._calls(each, shard, across) for each in self.in_parts()]
            total = np.where(
                across > 1, sum(parts) + PHASE + across * lane(shard._replace(columns=16), shard), total
            )
        for reading in self.having(MATRIX, PARTIALS):
            if isinstance(reading.source, Deferred) and not reading.source.written:
                total += reading.source.costs(grids)
            else:
                moving = ~self._stays(reading, grids)
                total, moves = total + moving * self._moving(reading, shard), moves | moving
        # A tiled row is multicast, to pairs if it can be. With spare memory, the loader repeats it.
        tiling = 2 * rows * columns // np.where((down % 2) | (rows < PAIRABLE_ROWS), 1, 2)
        pieces = ceil_div(
            rows * ceil_div(self.sizes[1], 16), self.work.tiles
        )  # Those that each tile receives.
        is_made = pieces * PANEL_BYTES > min(_LARGEST_KEPT, 2 * self.work.draft.setting.allowance)
        tiling += is_made * WORD * SMALLEST_PRICE * np.maximum(pieces, np.minimum(rows, 2 * PAIRABLE_ROWS))
        total += (self._bytes(shard, 0) + tiling * len(self.having(TILED))) // WORD
        cycles: Ints = total + PHASE * moves
        return cycles

    def _bytes(self, shard: Shard, matrices: Ints | int) -> Ints:
        """Those of so many matrices, and of its vectors."""
        (rows, columns, _), vectors, narrow = shard, len(self.having(ROW)), len(self.having(COLUMN, ELEMENT))
        size: Ints = (
            BYTES["fp32" if self.fp32_operands else "fp16"] * columns * (rows * matrices + vectors)
            + PANEL_BYTES * rows * narrow
        )
        return size + 2 * self.sizes[0] * len(self.having(DOWN))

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

    def _calls(self, kernel: Kernel, shard: Shard, parts: Ints | int = 1) -> Ints:
        count = self.sum.count if self.sum else 1
        known = {"rows": shard.rows, "columns": shard.columns, "parts": parts, "count": count}
        arguments = np.ones((len(shard.rows), len(kernel.arguments)), np.int64)
        for index, (name, _) in enumerate(kernel.arguments):
            arguments[:, index] = known.get(name.rpartition("_")[2], 1)
        with prefixed(f"the kernel {kernel.name}", ValueError):
            return formulas.priced(kernel, arguments, np.zeros((len(arguments), len(kernel.operands))))
