"""Add, GELU and layernorm: one call on each shard, with vectors sent to every shard that needs them."""

from collections.abc import Sequence

from ipubuild.compiler.mid.layout import Layout, cut
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.grids import Grid
from ipubuild.compiler.plan.products import choose_grid
from ipubuild.compiler.plan.views import View, view_of
from ipubuild.target import cycles
from ipubuild.target.calls import Kernel
from ipubuild.target.chip import WORD, ceil_div, round_up
from ipubuild.target.exchange import BARRIER

_GRAIN = 32  # Columns. A result cut at these can be cast to FP8 where it lies.
_MOST_ACROSS = 64
_KEPT = 3


def rowwise(
    work: Work, kernel: Kernel, matrices: Sequence[View], vectors: Sequence[View], constant: float = 0.0
) -> View:
    layout = _open_layout(work, kernel, matrices[0]) or _chosen_layout(work, kernel, matrices, len(vectors))
    rows_first = layout.stride("r") >= layout.stride("c") or layout.counts["r"] == 1
    along = Layout((0, 1), layout.columns, replicas=layout.counts["r"], order="xc" if rows_first else "cx")
    operands = [(work / role).fetch(view, layout) for role, view in zip("xy", matrices, strict=False)]
    roles = ("gain", "bias")[2 - len(vectors) :]
    operands += [(work / role).fetch(view, along) for role, view in zip(roles, vectors, strict=True)]
    return view_of(
        (work / kernel.kind).compute(kernel, operands, layout, constant=constant), matrices[0].shape
    )


def _open_layout(work: Work, kernel: Kernel, view: View) -> Layout | None:
    """The layout in which the operand's producer left it, if the recipe opens that boundary."""
    source = work.draft.values.get(view.whole or "")
    if source is None or source.role != "transient" or source.layout.shape != (1, view.rows, view.shape[-1]):
        return None
    if source.layout.owners > work.tiles or (kernel.kind == "layernorm" and source.layout.counts["c"] > 1):
        return None
    opened = work.draft.choices.pick(
        ("open_boundaries", source.operation), source.operation, False, (False, True)
    )
    return source.layout if opened else None


def _chosen_layout(work: Work, kernel: Kernel, matrices: Sequence[View], vectors: int) -> Layout:
    rows, columns = matrices[0].rows, matrices[0].shape[-1]
    units = rows, 1 if kernel.kind == "layernorm" else ceil_div(columns, _GRAIN)
    sources = [work.draft.values.get(view.whole or "") for view in matrices]
    present = [source.layout for source in sources if source and source.role != "parameter"]

    def layout_of(grid: Grid) -> Layout:
        return Layout(cut(rows, grid[0]), cut(columns, grid[1], _GRAIN)).canonical()

    def cost(grid: Grid) -> int:
        height, width = ceil_div(rows, grid[0]), round_up(ceil_div(columns, grid[1]), _GRAIN)
        staying = sum(layout.counts["r"] == grid[0] and layout == layout_of(grid) for layout in present)
        received = 2 * width * (height * (len(matrices) - staying) + vectors)
        regrouping = 2 * BARRIER * (grid[1] > 1)  # A later operator is likely to want whole rows.
        return int(
            _cycles(kernel, height, width, vectors) + BARRIER * bool(received) + received // WORD + regrouping
        )

    grids: list[Grid] = [
        (min(rows, work.tiles // across), across)
        for across in range(1, min(units[1], work.tiles, _MOST_ACROSS) + 1)
    ]
    return layout_of(choose_grid(work, work.operation, sorted(grids, key=cost)[:_KEPT], units, work.tiles))


def _cycles(kernel: Kernel, rows: int, columns: int, vectors: int) -> int:
    if kernel.kind == "add":
        return int(cycles.add(rows, columns, vectors))
    formulas = {"gelu": cycles.gelu, "bias_gelu": cycles.bias_gelu, "layernorm": cycles.layernorm}
    return int(formulas[kernel.kind](rows, columns))
