"""One call on each shard of a matrix, with rows and columns sent to every shard that needs them."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip.calls import COLUMN, DOWN, ELEMENT, MATRIX, ROW, TILED
from ipubuild.ipu.chip.chip import Ints, ceil_div, round_up
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, cut, widest
from ipubuild.ipu.compiler.plan.grids import Grid, useful_parts
from ipubuild.ipu.compiler.plan.lower.calls import Call, Reading
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred, Wish
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.spreading import beside
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import PAIRABLE_ROWS, sending_on
from ipubuild.ipu.compiler.remembering import remembered

_KEPT = 3
_EXCESS = 1 << 32  # What a byte beyond the budget counts for, beside a cycle.


def rowwise(role: str, *calls: Call) -> Deferred:
    """`calls` are ways to compute the same matrix. The first is the plainest."""
    chooser = _Chooser(work := calls[0].work, calls)

    def write(wish: Wish | None) -> View:
        opened = _open_layout(work, calls[0])
        return _write(work, role, *((calls[0], opened) if opened else chooser.choose(wish)))

    return Deferred(chooser.costs, write, calls[0].precision)


@frozen
class _Chooser:
    work: Work
    calls: Sequence[Call]

    def costs(self, grids: Sequence[Grid]) -> Ints:
        """It is either computed in a grid, or computed in one of its own and moved."""
        there = self._scores(self.calls, grids).min(axis=0)
        moved = (self._own_scores[:, None] + self.calls[0].form.regrouping(self._grids, grids)).min(axis=0)
        costs: Ints = np.where(list(map(self._allows, grids)), np.minimum(there, moved), moved) % _EXCESS
        return costs

    def choose(self, wish: Wish | None) -> tuple[Call, Layout]:
        work, calls, first = self.work, self.calls, self.calls[0]
        is_sent_on, wish = wish is None, wish if wish and first.groups == 1 else {}
        grids = list(
            dict.fromkeys(
                [
                    *self._grids,
                    *_finest(self._units, self._tiles, math.gcd(*(grid[0] for grid in wish)) or 1),
                    *filter(self._allows, wish),
                ]
            )
        )
        scores = self._scores(calls, grids)
        if wish:
            moving = (first.form.regrouping(grids, [*wish]) + list(wish.values())).min(axis=1)
            scores += np.minimum(moving, [wish.get(grid, _EXCESS) for grid in grids])
        elif is_sent_on:
            scores += sending_on(first.form.shards(grids))
        if producer := next((call.sum.work for call in calls if call.sum), None):
            fused = _fuses_sum(producer, bool(calls[scores.min(axis=1).argmin()].sum))
            kept = [index for index, call in enumerate(calls) if bool(call.sum) == fused]
            calls, scores = [calls[index] for index in kept], scores[kept]
        ranked = [grids[index] for index in np.argsort(scores.min(axis=0), kind="stable")[:_KEPT]]
        grid = work.choose_grid(work.name, ranked, self._units, first.groups)
        own = scores[:, grids.index(grid)] if grid in grids else self._scores(calls, [grid])
        call = calls[int(own.argmin())]
        work.draft.demands.append(int(call.form.held([grid])[0]))
        return call, call.layout(grid)

    @cached_property
    def _tiles(self) -> int:
        return self.work.tiles // self.calls[0].groups

    @cached_property
    def _units(self) -> Grid:
        kernel, (rows, columns) = self.calls[0].kernel, self.calls[0].sizes
        is_whole = kernel.whole_rows and not kernel.uses_statistics
        return rows, 1 if is_whole else ceil_div(columns, self.work.draft.grain)

    def _allows(self, grid: Grid) -> bool:
        return grid[0] <= self._units[0] and grid[1] <= self._units[1] and grid[0] * grid[1] <= self._tiles

    @cached_property
    def _grids(self) -> list[Grid]:
        """Those where an operand lies, those that line up with its cuts, and those that take most tiles."""
        present = [layout.grid for reading in self.calls[0].having(MATRIX) if (layout := reading.present())]
        blocks = [each.sum.blocks.counts["r"] for each in self.calls if each.sum][:1]
        # Tiles can receive a vector as a pair if the rows have an even number of parts.
        steps = dict.fromkeys([*blocks, *(grid[0] for grid in present[:1]), 2, 1])
        finest = (_finest(self._units, self._tiles, step) for step in steps)
        return list(dict.fromkeys(chain(filter(self._allows, present), *finest)))

    @cached_property
    def _own_scores(self) -> Ints:
        scores: Ints = self._scores(self.calls, self._grids).min(axis=0)
        return scores

    def _scores(self, calls: Sequence[Call], grids: Sequence[Grid]) -> Ints:
        """By call and grid. Memory beyond the budget counts first, and then cycles."""
        budget = self.work.draft.row_budget
        return np.array(
            [_EXCESS * np.maximum(0, call.form.held(grids) - budget) + call.cycles(grids) for call in calls]
        )


@remembered
def _finest(units: Grid, tiles: int, step: int) -> list[Grid]:
    """For each useful number of columns, the lowest shards whose number is a multiple of `step`."""
    rows, across = units[0], useful_parts(units[1], tiles)
    down = np.minimum(rows, tiles // across) // step * step
    down, across = down[down > 0], across[down > 0]
    fewest = round_up(ceil_div(np.array(rows), ceil_div(rows, down)), step)  # Whose shards are no taller.
    return list(zip(fewest.tolist(), across.tolist(), strict=True))


def _fuses_sum(producer: Work, default: bool) -> bool:
    choices, operation = producer.draft.choices, producer.operation
    is_named = default and choices.names_sum(operation, *producer.role)
    return choices.rewrite(("plans", producer.name, "fused"), operation, default, is_named, (True, False))


def _open_layout(work: Work, call: Call) -> Layout | None:
    """The layout in which the first matrix's producer left it, if the recipe opens that boundary."""
    first = next(iter(call.having(MATRIX)), None)
    if first is None or (layout := first.present()) is None:
        return None
    source = work.draft.values[first.view().whole or ""]
    if source.role != "transient" or layout.shape != (call.groups, *call.sizes) or layout.replicas > 1:
        return None
    if layout.owners > work.tiles or (call.kernel.whole_rows and layout.counts["c"] > 1):
        return None
    path = ("open_boundaries", source.operation)
    return layout if work.draft.choices.pick(path, source.operation, False, (False, True)) else None


def _write(work: Work, role: str, call: Call, layout: Layout) -> View:
    kernel, arguments, readings = call.form.whole(), dict(call.arguments), call.readings
    for reading in call.having(MATRIX):
        reading.view({layout.grid: 0} if call.groups == 1 else {})
    tiled = {id(reading): _tiled(reading, layout) for reading in call.having(TILED)}
    readings = [tiled.get(id(reading), reading) for reading in readings]
    if call.sum:
        arguments["count"] = call.sum.count
    if kernel.whole_rows and (parts := layout.counts["c"]) > 1:
        # The other operands share the phase of the statistics.
        (measure, kernel), arguments["parts"] = call.form.in_parts(), parts
        x, each = _fetch(readings[0], layout), evolve(layout, columns=cut(8 * parts, parts))
        measured = work.draft.view((work / "statistics").compute(measure, [x], each, "fp32"))
        operands = [x, *(_fetch(reading, layout) for reading in readings[1:])]
        operands.append((work / "statistics" / "all").copy(measured, beside(layout, columns=8 * parts)))
    else:
        first = {id(reading): _fetch(reading, layout) for reading in tiled.values()}
        operands = [first.get(id(reading)) or _fetch(reading, layout) for reading in readings]
    is_matrix = call.kernel.writes[0][1] == MATRIX
    written = layout if is_matrix else beside(layout, columns=1)
    result = (work / role).compute(kernel, operands, written, call.precision, arguments=arguments)
    return view_of(result, call.shape if is_matrix else (*call.shape[:-1], 1))


def _fetch(reading: Reading, layout: Layout) -> str:
    if isinstance(reading.source, Sum):
        return reading.source.stacked(reading.work, layout)
    view, row = reading.view(), beside(layout, one_row=True)
    layouts = {
        MATRIX: layout,
        ROW: row,
        TILED: evolve(row, rows=(0, view.rows)),
        COLUMN: beside(layout, columns=1),
        ELEMENT: beside(layout, one_row=True, columns=1),
        DOWN: beside(layout, one_row=True, columns=view.shape[-1]),
    }
    return reading.work.fetch(view, layouts[reading.extent])


def _tiled(reading: Reading, layout: Layout) -> Reading:
    """Repeats a row of weights once for all shards, in pieces that are each one multicast."""
    work, row, rows = reading.work, reading.view(), widest(layout.rows)
    width = work.draft.parameters[row.sources[0]].node.shape[-1]
    work.draft.home(row.sources[0], Layout((0, 1), cut(width, work.tiles, 48)))  # So that many tiles send it.
    across = cut(row.shape[-1], work.tiles, 16)
    pieces = Layout(cut(rows, max(1, min(rows // PAIRABLE_ROWS, work.tiles // (len(across) - 1)))), across)
    # A tile copies to itself more slowly.
    beside_home = OwnerMap((work.first + 1) % work.draft.tiles)
    tile = (work / "tile").copy(row.broadcast((rows, row.shape[-1])), pieces, beside_home)
    return evolve(reading, source=work.draft.view(tile))
