"""One call on each shard of a matrix, with rows and columns sent to every shard that needs them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import evolve, frozen

from ipubuild.compiler.mid.layout import Layout, cut
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.grids import Grid
from ipubuild.compiler.plan.products import choose_grid
from ipubuild.compiler.plan.spreading import GRAIN, beside
from ipubuild.compiler.plan.views import View, view_of
from ipubuild.errors import prefixed
from ipubuild.target import formulas, kernels
from ipubuild.target.calls import COLUMN, MATRIX, ROW, Kernel
from ipubuild.target.chip import WORD, ceil_div, round_up
from ipubuild.target.exchange import BARRIER
from ipubuild.target.formats import PANEL_BYTES

ELEMENT = "fp16(1, 1)"
EXTENTS = {MATRIX: "MATRIX", ROW: "ROW", COLUMN: "COLUMN", ELEMENT: "ELEMENT"}
_MOST_ACROSS = 64
_KEPT = 3
Sizes = tuple[int, int, int]  # Groups, rows in each, and columns.


@frozen
class Reading:
    """An operand, and the site of its copy."""

    work: Work
    view: View
    extent: str


def rowwise(
    work: Work,
    role: str,
    kernel: Kernel,
    shape: tuple[int, ...],
    readings: Sequence[Reading],
    arguments: Mapping[str, float],
    groups: int = 1,
) -> View:
    """A ROW or an ELEMENT has one for each of `groups` equal runs of rows."""
    sizes = groups, math.prod(shape[:-1]) // groups, shape[-1]
    matrices = [reading.view for reading in readings if reading.extent == MATRIX]
    layout = _open_layout(work, kernel, sizes, matrices) or _chosen_layout(work, kernel, sizes, readings)
    layouts = {
        MATRIX: layout,
        ROW: beside(layout, one_row=True),
        COLUMN: beside(layout, columns=1),
        ELEMENT: beside(layout, one_row=True, columns=1),
    }
    operands = [reading.work.fetch(reading.view, layouts[reading.extent]) for reading in readings]
    if kernel.whole_rows and (parts := layout.counts["c"]) > 1:
        kernel, arguments = kernels.in_parts(kernel), {**arguments, "parts": parts}
        each = evolve(layout, columns=cut(8 * parts, parts))
        measured = (work / "statistics").compute(kernels.STATISTICS, operands[:1], each, "fp32")
        operands.append(
            (work / "statistics" / "all").copy(work.draft.view(measured), beside(layout, columns=8 * parts))
        )
    extent = kernel.writes[0][1]
    result = (work / role).compute(kernel, operands, layouts[extent], arguments=arguments)
    return view_of(result, shape if extent == MATRIX else (*shape[:-1], 1))


def _open_layout(work: Work, kernel: Kernel, sizes: Sizes, matrices: Sequence[View]) -> Layout | None:
    """The layout in which the first matrix's producer left it, if the recipe opens that boundary."""
    source = work.draft.values.get(matrices[0].whole or "") if matrices else None
    if source is None or source.role != "transient":
        return None
    layout = source.layout
    if layout.shape != sizes or layout.replicas > 1:
        return None
    if layout.owners > work.tiles or (kernel.whole_rows and layout.counts["c"] > 1):
        return None
    opened = work.draft.choices.pick(
        ("open_boundaries", source.operation), source.operation, False, (False, True)
    )
    return layout if opened else None


def _chosen_layout(work: Work, kernel: Kernel, sizes: Sizes, readings: Sequence[Reading]) -> Layout:
    (groups, rows, columns), tiles = sizes, work.tiles // sizes[0]
    units = rows, 1 if kernel.whole_rows and not kernel.uses_statistics else ceil_div(columns, GRAIN)
    matrices = [reading.view for reading in readings if reading.extent == MATRIX]
    vectors = sum(reading.extent == ROW for reading in readings)
    narrow = len(readings) - len(matrices) - vectors
    sources = [work.draft.values.get(view.whole or "") for view in matrices]
    present = [source.layout for source in sources if source and source.role != "parameter"]

    def layout_of(grid: Grid) -> Layout:
        return Layout(cut(rows, grid[0]), cut(columns, grid[1], GRAIN), groups).canonical()

    def shard(grid: Grid) -> tuple[int, int]:
        return ceil_div(rows, grid[0]), round_up(ceil_div(columns, grid[1]), GRAIN)

    def held(grid: Grid, count: int) -> int:
        height, width = shard(grid)
        return 2 * width * (height * count + vectors) + PANEL_BYTES * height * narrow

    def excess(grid: Grid) -> int:
        return max(0, held(grid, len(matrices) + 1) - work.draft.row_budget)

    def moving(grid: Grid) -> int:
        staying = sum(layout.counts["r"] == grid[0] and layout == layout_of(grid) for layout in present)
        received = held(grid, len(matrices) - staying)
        regrouping = 2 * BARRIER * (grid[1] > 1)  # A later operator is likely to want whole rows.
        return BARRIER * bool(received) + received // WORD + regrouping

    most = min(units[1], tiles)
    counts = [
        *range(1, min(most, _MOST_ACROSS) + 1),
        *(n for n in (128, 256, 512, most) if _MOST_ACROSS < n <= most),
    ]
    every: list[Grid] = [(min(rows, tiles // across), across) for across in counts]
    # Rows are cut finely, or cut at all for a kernel that wants them whole, only to save memory.
    grids = every[: 1 if kernel.whole_rows else _MOST_ACROSS]
    if all(map(excess, grids)):
        grids = every[: max(_MOST_ACROSS, every.index(min(every, key=excess)) + 1)]
    cycles = dict(zip(grids, _cycles(kernel, list(map(shard, grids))), strict=True))
    ranked = sorted(grids, key=lambda grid: (excess(grid), cycles[grid] + moving(grid)))[:_KEPT]
    grid = choose_grid(work, work.name, ranked, units, tiles)
    work.draft.demands.append(held(grid, len(matrices) + 1))
    return layout_of(grid)


def _cycles(kernel: Kernel, shards: Sequence[tuple[int, int]]) -> list[int]:
    """Of one call on each of these rows and columns."""
    kinds = [name.rpartition("_")[2] for name, _ in kernel.arguments]
    arguments = [
        [{"rows": rows, "columns": columns}.get(kind, 1) for kind in kinds] for rows, columns in shards
    ]
    addresses = np.zeros((len(shards), len(kernel.operands)))
    with prefixed(f"the kernel {kernel.name}", ValueError):
        cycles: list[int] = formulas.priced(kernel, np.array(arguments), addresses).tolist()
    return cycles
