"""What a call would take on each grid, wherever its operands are. It knows nothing of any one plan."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from ipubuild.core.errors import prefixed
from ipubuild.ipu.chip import formulas, kernels
from ipubuild.ipu.chip.calls import COLUMN, DOWN, ELEMENT, MATRIX, ROW, TILED, Kernel
from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import BYTES, PANEL_BYTES, Precision
from ipubuild.ipu.compiler.plan.grids import Grid
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, PHASE, Shard, lane, regrouping, shards_on
from ipubuild.ipu.compiler.remembering import remembered

_LARGEST_KEPT = 4096  # Bytes on a tile. A tiled row that takes more is not expected to stay resident.


@frozen(cache_hash=True)
class Form:
    """`extents` are those of the operands that it reads, and `precision` and `sizes` those of its result.

    If it adds up `count` partials itself, `partial` is their largest shard.
    """

    kernel: Kernel
    extents: tuple[str, ...]
    fp32_operands: tuple[str, ...]
    precision: Precision
    sizes: tuple[int, int]
    tiles: int
    grain: int
    allowance: int
    partial: Shard | None
    count: int

    def whole(self) -> Kernel:
        """The kernel, for the precisions that its operands have."""
        return kernels.in_fp32(self.kernel, self.fp32_operands)

    def in_parts(self) -> tuple[Kernel, Kernel]:
        measure, merge = kernels.in_parts(self.kernel)
        measured = ["x"] * (self.kernel.operands[0] in self.fp32_operands)
        return kernels.in_fp32(measure, measured), kernels.in_fp32(merge, self.fp32_operands)

    def shards(self, grids: Sequence[Grid]) -> Shard:
        return shards_on(grids, *self.sizes, self.grain)

    @remembered
    def held(self, grids: Sequence[Grid]) -> Ints:
        """The bytes that a tile holds."""
        shard, matrices = self.shards(grids), self._having(MATRIX, TILED)
        if not self.partial:
            return self._bytes(shard, matrices + 1)
        beside = 2 * np.maximum(
            self.partial.size, shard.size
        )  # The partials are sent before the result is made.
        held: Ints = self._bytes(shard, matrices + self.count) + beside
        return held

    @remembered
    def cycles(self, grids: Sequence[Grid]) -> Ints:
        """Those of its calls, and of bringing its vectors."""
        rows, columns, _ = shard = self.shards(grids)
        down, across = np.array(grids).T
        calls = self._calls(self.whole(), shard)
        if self.kernel.whole_rows and across.max() > 1:
            parts = sum(self._calls(each, shard, across) for each in self.in_parts())
            calls = np.where(
                across > 1, parts + PHASE + across * lane(shard._replace(columns=16), shard), calls
            )
        # A tiled row is multicast, to pairs if it can be. With spare memory, the loader repeats it.
        tiling = 2 * rows * columns // np.where((down % 2) | (rows < PAIRABLE_ROWS), 1, 2)
        pieces = ceil_div(rows * ceil_div(self.sizes[1], 16), self.tiles)  # Those that each tile receives.
        is_made = pieces * PANEL_BYTES > min(_LARGEST_KEPT, 2 * self.allowance)
        tiling += is_made * WORD * SMALLEST_PRICE * np.maximum(pieces, np.minimum(rows, 2 * PAIRABLE_ROWS))
        cycles: Ints = calls + (self._bytes(shard, 0) + tiling * self._having(TILED)) // WORD
        return cycles

    @remembered
    def regrouping(self, sources: Sequence[Grid], destinations: Sequence[Grid]) -> Ints:
        """The cycles of moving its result, by source and destination."""
        by_source = Shard(*(each[:, None] for each in self.shards(sources)))
        cycles: Ints = PHASE + regrouping(by_source, self.shards(destinations), precision=self.precision)
        return cycles

    def _having(self, *extents: str) -> int:
        return sum(map(self.extents.count, extents))

    def _bytes(self, shard: Shard, matrices: int) -> Ints:
        """Those of so many matrices, and of its vectors."""
        element = BYTES["fp32" if self.fp32_operands else "fp16"]
        wide = element * shard.columns * (shard.rows * matrices + self._having(ROW))
        narrow = PANEL_BYTES * shard.rows * self._having(COLUMN, ELEMENT)
        size: Ints = wide + narrow + 2 * self.sizes[0] * self._having(DOWN)
        return size

    def _calls(self, kernel: Kernel, shard: Shard, parts: Ints | int = 1) -> Ints:
        known = {"rows": shard.rows, "columns": shard.columns, "parts": parts, "count": self.count}
        arguments = np.ones((len(shard.rows), len(kernel.arguments)), np.int64)
        for index, (name, _) in enumerate(kernel.arguments):
            arguments[:, index] = known.get(name.rpartition("_")[2], 1)
        with prefixed(f"the kernel {kernel.name}", ValueError):
            return formulas.priced(kernel, arguments, np.zeros((len(arguments), len(kernel.operands))))
