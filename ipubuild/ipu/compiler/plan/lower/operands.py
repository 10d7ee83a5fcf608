"""Brings a product's operands to its grid, in its format.

An operand is first packed: gathered into whole pieces of the grid's blocks on a workspace, where it is cast.
Each piece is then one multicast. Operands take each step together, so that their copies share barriers.
"""

import math
from typing import Any

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.formats import Precision, matrix_bytes, panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, widest
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.grids import Grid, useful_parts
from ipubuild.ipu.compiler.plan.lower.deferred import Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.spreading import spread
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, PHASE, Shard, largest_shard, regrouping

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


def pieces_of(layout: Layout, tiles: int, precision: Precision, rows: int | None = None) -> Layout:
    """The layout in which an operand is packed."""
    return spread(layout, tiles, precision, rows, PAIRABLE_ROWS if is_paired(layout) else 1)


def wish_of(work: Work, layout: Layout, precision: Precision) -> Wish:
    """The grids from which an operand can be sent to `layout`, with what it takes to cast and send it."""
    (_, rows, columns), blocks = layout.shape, layout.counts["r"]
    across = useful_parts(ceil_div(columns, work.draft.grain), work.tiles)
    down = np.minimum(rows, work.tiles // across) // blocks  # So that each shard is a piece of one block.
    tall = np.minimum(down, max(1, rows // blocks // PAIRABLE_ROWS))
    pairs = zip((blocks * np.append(tall, down)).tolist(), 2 * across.tolist(), strict=True)
    grids: list[Grid] = [grid for grid in dict.fromkeys(pairs) if grid[0]] or [(1, 1)]
    shards = work.shards_of(grids, rows, columns)
    costs = _sending(shards, layout, precision) + (precision == "fp8") * cycles.cast(*shards)
    return dict(zip(grids, costs.tolist(), strict=True))


def is_paired(layout: Layout) -> bool:
    """Whether its blocks go to whole pairs of tiles, in panels that are long enough."""
    return layout.replicas % 2 == 0 and layout.stride("x") == 1 and widest(layout.rows) >= PAIRABLE_ROWS


def _sending(source: Shard, layout: Layout, precision: Precision) -> Any:
    """The cycles, beside the barrier, of sending shards of this size to the blocks of `layout`."""
    rate = 1 + is_paired(layout) * (source[0] >= PAIRABLE_ROWS)
    return regrouping(source, largest_shard(layout), precision=precision) // rate


def _at_home(operand: Operand) -> Operand:
    """A parameter rests in the format of the product, already in pieces of its blocks."""
    draft, view = operand.work.draft, operand.view
    if operand.layout.groups > 1 or not draft.is_parameter(view):
        return operand
    home = draft.home(
        view.whole or "", operand.layout, operand.precision, operand.scale, is_paired(operand.layout)
    )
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
    there, block = largest_shard(source), largest_shard(operand.layout)
    early = min(_routes(operand, there, "fp8")) + cycles.cast(*there)
    direct, packed = _routes(operand, there, "fp16")
    return bool(early < min(direct + cycles.cast(*block), packed + cycles.cast(*_piece(operand))))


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
    pieces = pieces_of(layout, workspace.size(work.tiles), operand.precision, rows)
    return operand.fetched(work / "pack", pieces, workspace), True


def _worth_packing(operand: Operand) -> bool:
    layout, view, precision = operand.layout, operand.view, operand.precision
    if layout.replicas == 1 or operand.needs_cast:
        return layout.replicas > 1
    windows, values = view.windows(layout.groups, layout.rows[-1]), operand.work.draft.values
    if not (shards := [largest_shard(values[name].layout) for name in windows if name in values]):
        return False
    _, source_column, _, column, rows, columns = np.hstack([each.table for each in windows.values()])
    is_shifted = ((source_column - column) % panel_width(precision)).any()
    source = 1 if is_shifted else min(int(rows.mean()), max(shards)[0]), max(shards)[1]
    (direct, packed), block = _routes(operand, source, precision), largest_shard(layout)
    if (rows * columns).sum() < math.prod(layout.shape):  # Whatever has a hole is first filled with zeros.
        direct += cycles.copy(matrix_bytes(*block, precision), 1, 0)
        packed += cycles.copy(matrix_bytes(*_piece(operand), precision), 1, 0)
    transfers = ceil_div(block[0], source[0]) * ceil_div(block[1], panel_width(precision))
    return bool(packed < direct or transfers > _UNPACKED_FRAGMENTS)


def _routes(operand: Operand, source: Shard, precision: Precision) -> tuple[int, int]:
    """The cycles of sending it from shards of this size and precision: at once, and by way of packing."""
    piece, layout = _piece(operand), operand.layout
    packing = PHASE + regrouping(source, piece, precision=precision)
    return int(_sending(source, layout, precision)), int(packing + _sending(piece, layout, operand.precision))


def _piece(operand: Operand) -> Shard:
    return largest_shard(pieces_of(operand.layout, operand.work.tiles, operand.precision))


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
