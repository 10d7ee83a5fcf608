"""Brings a product's operands to its grid, in its format.

An operand is first packed: gathered into whole pieces of the grid's blocks on a workspace, where it is cast.
Each piece is then one multicast. Operands take each step together, so that their copies share barriers.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import Ints, ceil_div
from ipubuild.ipu.chip.formats import Precision, matrix_bytes, panel_width
from ipubuild.ipu.compiler.mid.ir import Windows
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, widest
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.grids import Grid, useful_parts
from ipubuild.ipu.compiler.plan.lower.deferred import Wish
from ipubuild.ipu.compiler.plan.lower.draft import Draft, Work
from ipubuild.ipu.compiler.plan.lower.spreading import cheapest, spread
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import (
    PAIRABLE_ROWS,
    PHASE,
    Shard,
    largest_shard,
    regrouping,
    shards_on,
)
from ipubuild.ipu.compiler.remembering import remembered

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


def wish_of(work: Work, layout: Layout, precision: Precision) -> Wish:
    """The grids from which an operand can be sent to `layout`, with what it takes to cast and send it."""
    return _wish(layout, precision, work.tiles, work.draft.grain)


@remembered
def _wish(layout: Layout, precision: Precision, tiles: int, grain: int) -> Wish:
    (_, rows, columns), blocks = layout.shape, layout.counts["r"]
    across = useful_parts(ceil_div(columns, grain), tiles)
    most = np.minimum(rows, tiles // across)
    fine = most // blocks * blocks  # So that each shard is a piece of one block.
    tall = np.minimum(fine, blocks * max(1, rows // blocks // PAIRABLE_ROWS))
    pairs = zip(np.concatenate([tall, fine, most]).tolist(), 3 * across.tolist(), strict=True)
    grids: list[Grid] = [grid for grid in dict.fromkeys(pairs) if grid[0]]
    shards = shards_on(grids, rows, columns, grain)
    costs = _sending(shards, layout, precision) + (precision == "fp8") * _casting(shards)
    return dict(zip(grids, costs.tolist(), strict=True))


@frozen
class Route:
    """The cycles of bringing a matrix to a product's blocks. If it `casts`, its `source` is in FP16."""

    source: Shard
    blocks: Layout
    tiles: int
    precision: Precision
    casts: bool

    @property
    @remembered
    def direct(self) -> int:
        casting = self.casts * _casting(largest_shard(self.blocks))
        return int(_sending(self.source, self.blocks, "fp16" if self.casts else self.precision) + casting)

    @property
    @remembered
    def packed(self) -> int:
        return int(self._by_way_of(largest_shard(self.pieces)))

    @property
    @remembered
    def pieces(self) -> Layout:
        return cheapest(self.blocks, self.tiles, self._by_way_of, self.precision)

    def _by_way_of(self, piece: Shard) -> Any:
        packing = regrouping(self.source, piece, precision="fp16" if self.casts else self.precision)
        return PHASE + packing + self.casts * _casting(piece) + _sending(piece, self.blocks, self.precision)


def is_paired(layout: Layout) -> bool:
    """Whether its blocks go to whole pairs of tiles, in panels that are long enough."""
    return layout.replicas % 2 == 0 and layout.stride("x") == 1 and widest(layout.rows) >= PAIRABLE_ROWS


@remembered
def _sending(source: Shard, layout: Layout, precision: Precision) -> Any:
    """The cycles, beside the barrier, of sending shards like `source` to the blocks of `layout`."""
    block = largest_shard(layout)
    # Pieces that are too short go unpaired. If the cuts do not line up, so may those at the ends of a block.
    lowest = np.where(source.parts > 0, layout.rows[-1] // np.maximum(1, source.parts), source.rows)
    unpaired = ~source.lines_up_with(block) * np.minimum(block.rows, 2 * PAIRABLE_ROWS**2 // source.rows)
    paired = is_paired(layout) * (lowest >= PAIRABLE_ROWS) * (block.rows - unpaired)
    return regrouping(source, block, precision=precision) * (2 * block.rows - paired) // (2 * block.rows)


def _casting(shard: Shard) -> Any:
    return cycles.cast(shard.rows, shard.columns)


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
    if source.layout.owners > work.tiles or _has_odd_edges(operand):  # No copy moves single bytes.
        return operand
    default = bool(operand.view.whole) and _is_cheaper_early(operand)
    is_early = work.pick(("cast_before_copies", work.site), default, (False, True))
    return _cast(operand) if is_early else operand


def _is_cheaper_early(operand: Operand) -> bool:
    """An early cast halves the bytes to move, and may leave nothing to pack."""
    late = _route(operand)
    early = evolve(late, casts=False)
    return bool(min(early.direct, early.packed) + _casting(late.source) < min(late.direct, late.packed))


def _has_odd_edges(operand: Operand) -> bool:
    """Whether a copy of it starts or ends at an odd column. A whole row takes its padding along."""
    view, values = operand.view, operand.work.draft.values
    for name, windows in view.windows(1, view.rows).items():
        _, source_column, _, column, _, columns = windows.table
        width = values[name].layout.columns[-1] if name in values else view.shape[-1]
        if ((source_column | column | columns) % 2)[(columns != width) | (columns != view.shape[-1])].any():
            return True
    return False


def _pack(operand: Operand) -> tuple[Operand, bool]:
    work, choices, layout = operand.work, operand.work.draft.choices, operand.layout
    source = work.draft.values.get(operand.view.whole or "")
    if source is not None and (source.role == "parameter" or source.layout == layout.canonical()):
        return operand, False
    default = choices.count(("packing_rows",), "", None, _PACKING_ROWS)
    height, path = (("packing", work.site, key) for key in ("rows", "workspace"))
    rows, route = choices.count(height, work.operation, default, _PACKING_ROWS[:2]), _route(operand)
    if rows is None and not _worth_packing(operand, route):
        if path not in choices.asked and not choices.names_site(work.operation, *work.role, "pack"):
            return operand, False
        rows = choices.decide(height, work.operation, widest(layout.rows), default, _PACKING_ROWS[:2])
    if rows == 0:
        return operand, False
    workspace = choices.owners(path, work.operation, OwnerMap())
    if fault := workspace.fault(layout.owners // layout.replicas, work.tiles):
        raise RecipeError(path, f"cannot hold the operand's blocks within its operator's tiles: {fault}.")
    if (tiles := workspace.size(work.tiles)) != route.tiles:
        route = evolve(route, tiles=tiles)
    pieces = route.pieces if rows is None else spread(layout, tiles, operand.precision, rows)
    return operand.fetched(work / "pack", pieces, workspace), True


def _route(operand: Operand) -> Route:
    source = source_of(operand.work.draft, operand.view, operand.layout.groups)
    return Route(source, operand.layout, operand.work.tiles, operand.precision, operand.needs_cast)


def source_of(draft: Draft, view: View, groups: int) -> Shard:
    """The shards that it comes from. If it is no whole value, they are taken to be like its usual window."""
    layouts = [draft.values[name].layout for name in view.sources if name in draft.values]
    source = max(map(largest_shard, layouts), default=Shard(view.rows, view.shape[-1]))
    if view.whole and layouts and layouts[0].shape[:2] == (groups, view.rows // groups):
        return source
    _, source_column, _, column, rows, columns = _table(view.windows(1, view.rows))
    ends = (column + columns) % view.shape[-1]
    if not rows.size or ((source_column | column | ends) % 16).any():  # Parts of panels go a row at a time.
        return Shard(1, source.columns)
    return Shard(min(source.rows, int(rows @ columns // columns.sum())), source.columns)


def _table(windows: Mapping[str, Windows]) -> Ints:
    return np.hstack([np.zeros((6, 0), np.int64), *(each.table for each in windows.values())])


def _worth_packing(operand: Operand, route: Route) -> bool:
    if operand.layout.replicas == 1:
        return False
    block, precision, saved = largest_shard(operand.layout), operand.precision, route.direct - route.packed
    if _has_odd_edges(operand):  # Every replica would pick out halfwords, which is very slow.
        return True
    *_, rows, columns = _table(operand.view.windows(1, operand.view.rows))
    if rows @ columns < math.prod(operand.layout.shape):  # Whatever has a hole is first filled with zeros.
        direct, packed = (matrix_bytes(*each[:2], precision) for each in (block, largest_shard(route.pieces)))
        saved += cycles.copy(direct, 1, 0) - cycles.copy(packed, 1, 0)
    transfers = ceil_div(block.rows, route.source.rows) * ceil_div(block.columns, panel_width(precision))
    return bool(saved > 0 or transfers > _UNPACKED_FRAGMENTS)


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
