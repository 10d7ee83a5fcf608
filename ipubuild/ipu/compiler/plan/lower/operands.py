"""Brings a product's operands to its grid, in its format.

An operand is first packed: gathered into whole pieces of the grid's blocks on a workspace, where it is cast.
Each piece is then one multicast. Operands take each step together, so that their copies share barriers.
"""

import math

from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import WORD, ceil_div
from ipubuild.ipu.chip.exchange import BARRIER
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, widest
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.grids import Grid, useful_parts
from ipubuild.ipu.compiler.plan.lower.deferred import PHASE, largest_shard
from ipubuild.ipu.compiler.plan.lower.draft import Work, narrow_fragments
from ipubuild.ipu.compiler.plan.lower.spreading import GRAIN, PAIRABLE_ROWS, spread
from ipubuild.ipu.compiler.plan.lower.views import View, view_of

_UNPACKED_FRAGMENTS = 128  # A block that would be multicast in more fragments than this is packed first.
_PACKING_ROWS = (None, 0, 32, 64, 128, 256)  # None leaves it to the planner, and 0 is no packing.


@frozen
class Operand:
    work: Work
    view: View
    layout: Layout
    precision: Precision
    scale: int

    @property
    def needs_cast(self) -> bool:
        source = self.work.draft.values.get(self.view.sources[0])
        return self.precision != (source.precision if source else "fp16")

    def fetched(self, work: Work, layout: Layout, owners: OwnerMap | None = None) -> "Operand":
        return evolve(self, view=work.draft.view(work.fetch(self.view, layout, owners)))


def deliver(*operands: Operand) -> list[str]:
    return send(*prepared(*operands))


def send(*operands: Operand) -> list[str]:
    arrived = [operand.fetched(operand.work, operand.layout) for operand in operands]
    return [_cast(operand).view.sources[0] for operand in arrived]


def prepared(*operands: Operand) -> list[Operand]:
    """Ready to be sent to the grid. One that is not packed may still need its cast."""
    resting = [_at_home(operand) for operand in operands]
    early = [_cast_early(operand) for operand in resting]
    packed = [_pack(operand) for operand in early]
    return [_cast(operand) if was_packed else operand for operand, was_packed in packed]


def pieces_of(layout: Layout, work: Work, precision: Precision, rows: int | None = None) -> Layout:
    """The layout in which an operand is packed."""
    least_rows = PAIRABLE_ROWS if _is_paired(layout) else 1
    return spread(layout, work.tiles, precision, rows, least_rows)


def unpacked_grids(layout: Layout, tiles: int, precision: Precision) -> list[Grid]:
    """Those from which an operand can be sent to `layout` with no packing."""
    (_, rows, columns), blocks = layout.shape, layout.counts["r"]
    grids: list[Grid] = []
    for across in useful_parts(ceil_div(columns, GRAIN), tiles).tolist():
        down = min(rows, tiles // across)
        if _packing_pays(layout, precision, 1):  # Then each shard must be a tall piece of one block.
            down = blocks * min(down // blocks, max(1, rows // blocks // PAIRABLE_ROWS))
        grids += [(down, across)] * bool(down)
    return grids


def _at_home(operand: Operand) -> Operand:
    """A parameter rests in the format of the product, already in pieces of its blocks."""
    draft, view = operand.work.draft, operand.view
    if operand.layout.groups > 1 or not draft.is_parameter(view):
        return operand
    home = draft.home(view.whole or "", operand.layout, operand.precision, operand.scale)
    rows = min(draft.values[home].layout.rows[-1], operand.layout.rows[-1])
    return evolve(operand, view=view_of(home, (rows, view.shape[-1])))


def _cast_early(operand: Operand) -> Operand:
    work, sources = operand.work / "cast", operand.view.sources
    source = work.draft.values.get(sources[0])
    if not operand.needs_cast or len(sources) > 1 or source is None or source.role == "parameter":
        return operand
    if any(edge % panel_width(operand.precision) for edge in source.layout.columns[:-1]):
        return operand
    if source.layout.owners > work.tiles or _splits_halfwords(operand.view, source.layout.columns[-1]):
        return operand
    default = bool(operand.view.whole) and _is_cheaper_early(operand, source.layout)
    is_early = work.pick(("cast_before_copies", work.site), default, (False, True))
    return _cast(operand) if is_early else operand


def _is_cheaper_early(operand: Operand, source: Layout) -> bool:
    """An early cast halves the bytes to move, and may leave nothing to pack."""
    layout, precision = operand.layout, operand.precision
    there, piece = largest_shard(source), largest_shard(pieces_of(layout, operand.work, precision))
    words = 2 * max(math.prod(there), math.prod(piece)) // WORD
    early = cycles.cast(*there) + words // 2 + PHASE * _packing_pays(layout, precision, _lowest(source))
    return bool(early < cycles.cast(*piece) + words + PHASE * (layout.replicas > 1))


def _splits_halfwords(view: View, source_columns: int) -> bool:
    """Whether a copy of it in FP8 would, which none can. A whole row takes its padding along."""
    for _, source_column, _, column, _, columns in (
        each.table for each in view.windows(1, view.rows).values()
    ):
        is_whole = (columns == source_columns) & (columns == view.shape[-1])
        if ((source_column | column | columns) % 2)[~is_whole].any():
            return True
    return False


def _pack(operand: Operand) -> tuple[Operand, bool]:
    work, draft, layout = operand.work, operand.work.draft, operand.layout
    source = draft.values.get(operand.view.whole or "")
    if source is not None and (source.role == "parameter" or source.layout == layout.canonical()):
        return operand, False
    default = draft.choices.count(("packing_rows",), "", None, _PACKING_ROWS)
    height, path = (("packing", work.site, key) for key in ("rows", "workspace"))
    rows = draft.choices.count(height, work.operation, default, _PACKING_ROWS[:2])
    if rows is None and not _worth_packing(operand):
        if path not in draft.choices.asked and not draft.choices.names_site(
            work.operation, *work.role, "pack"
        ):
            return operand, False
        rows = draft.choices.decide(height, work.operation, widest(layout.rows), default, _PACKING_ROWS[:2])
    if rows == 0:
        return operand, False
    workspace = draft.choices.owners(path, work.operation, OwnerMap())
    if fault := workspace.fault(layout.owners // layout.replicas, work.tiles):
        raise RecipeError(path, f"cannot hold the operand's blocks within its operator's tiles: {fault}.")
    pieces = pieces_of(layout, evolve(work, tiles=workspace.size(work.tiles)), operand.precision, rows)
    return operand.fetched(work / "pack", pieces, workspace), True


def _worth_packing(operand: Operand) -> bool:
    layout, view, values = operand.layout, operand.view, operand.work.draft.values
    if layout.replicas == 1 or operand.needs_cast or view.rows < layout.groups * layout.rows[-1]:
        return layout.replicas > 1
    if view.whole in values:
        return _packing_pays(layout, operand.precision, _lowest(values[view.whole].layout))
    shifted = narrow_fragments(view.windows(1, view.rows), "fp16") > 0
    tallest = [widest(values[name].layout.rows) for name in view.sources if name in values]
    runs = ceil_div(widest(layout.rows), 1 if shifted else min(tallest, default=layout.rows[-1]))
    return runs * ceil_div(widest(layout.columns), panel_width(operand.precision)) > _UNPACKED_FRAGMENTS


def _packing_pays(layout: Layout, precision: Precision, height: int) -> bool:
    """Whether shards of `height` rows would be too many fragments, or lose more by going unpaired."""
    rows, panels = widest(layout.rows), ceil_div(widest(layout.columns), panel_width(precision))
    if layout.replicas == 1 or height >= min(rows - 1, PAIRABLE_ROWS):
        return False
    unpaired = _is_paired(layout) * rows * panels * PANEL_BYTES // (2 * WORD)
    return ceil_div(rows, height) * panels > _UNPACKED_FRAGMENTS or unpaired > PHASE + BARRIER // 2


def _is_paired(layout: Layout) -> bool:
    """Whether its blocks go to whole pairs of tiles, in panels that are long enough."""
    return layout.replicas % 2 == 0 and layout.stride("x") == 1 and widest(layout.rows) >= PAIRABLE_ROWS


def _lowest(layout: Layout) -> int:
    return layout.rows[-1] // layout.counts["r"]


def _cast(operand: Operand) -> Operand:
    """Casts the view's one source where it lies."""
    if not operand.needs_cast:
        return operand
    (name,) = operand.view.sources
    source = operand.work.draft.values[name]
    result = (operand.work / "cast").compute(
        kernels.CAST, [name], source.layout, operand.precision, operand.scale, owners=source.owners
    )
    return evolve(operand, view=evolve(operand.view, sources=(result,)))
