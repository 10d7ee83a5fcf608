"""Attention, with all its scores at once (materialised) or a block of keys at a time (flash)."""

import math
from functools import partial

from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import ceil_div, round_up
from ipubuild.ipu.chip.formats import SCALES
from ipubuild.ipu.compiler.mid.layout import Layout, widest
from ipubuild.ipu.compiler.plan.grids import Problem
from ipubuild.ipu.compiler.plan.lower import transposition
from ipubuild.ipu.compiler.plan.lower.deferred import PHASE
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.operands import Operand, deliver, pieces_of
from ipubuild.ipu.compiler.plan.lower.products import ProductPlan, choose_plan, multiply
from ipubuild.ipu.compiler.plan.lower.spreading import beside, by_rows
from ipubuild.ipu.compiler.plan.lower.views import View, concatenated
from ipubuild.ipu.compiler.plan.setting import Format

_KEY_BLOCKS = (512, 256, 128, 64)
_WORKERS = 6


@frozen
class Scoring:
    """With a `diagonal`, query i sees the keys up to i + diagonal. A mask has a matrix for each head."""

    scale: float
    diagonal: int | None = None
    mask: View | None = None
    padding: View | None = None

    def sliced(self, axis: int, start: int, stop: int) -> "Scoring":
        """For some of the heads (axis 0), the queries (1) or the keys (2)."""
        mask, padding = (
            each.sliced(axis, start, stop) if each and (axis != 1 or each.shape[1] > 1) else each
            for each in (self.mask, self.padding)
        )
        diagonal = None if self.diagonal is None else self.diagonal + (0, start, -start)[axis]
        return Scoring(self.scale, diagonal, mask, padding)


@frozen
class Values:
    """`[heads, keys, width]`, or if it `is_turned`, `[heads, width, keys]` in whole panels of keys."""

    view: View
    is_turned: bool = False

    @property
    def width(self) -> int:
        return self.view.shape[1 if self.is_turned else 2]

    def of_heads(self, start: int, stop: int) -> "Values":
        return evolve(self, view=self.view.sliced(0, start, stop))

    def of_keys(self, start: int, stop: int) -> "Values":
        if self.is_turned:
            stop = min(self.view.shape[2], start + round_up(stop - start, 16))
        return evolve(self, view=self.view.sliced(2 if self.is_turned else 1, start, stop))

    def gather(self, work: Work, plan: ProductPlan, queries: int) -> str:
        """Packs them for their product, or for the transpose that comes before it."""
        if not self.is_turned:
            return transposition.gather(work, self.view)
        (heads, width, keys), precision = self.view.shape, plan.format.precision
        layout = plan.layouts(Problem(heads, queries, width, keys, precision))[1]
        return (work / "gather").fetch(self.view, pieces_of(layout, work, precision))


Operands = tuple[View, View, Values]


def attention(work: Work, q: View, k: View, v: Values, scoring: Scoring) -> View:
    """Each of q, k and v has a matrix for each head."""
    name, (heads, queries, depth), keys = work.name, q.shape, k.shape[1]
    waves = transposition.waves(work, heads)
    groups = waves[0][1][1]
    formats = [work.choose_format(f"{name}/{part}", False) for part in ("qk", "pv")]
    # A tile holds its rows of scores twice over, as it gathers them and as it takes their softmax.
    per_key = (7 if scoring.mask else 5) * ceil_div(queries, work.tiles // groups)
    fitting = [block for block in (keys, *_KEY_BLOCKS) if per_key * block <= work.draft.budget]
    default = max(fitting, default=_KEY_BLOCKS[-1])
    blocks = [0, *(block for block in _KEY_BLOCKS if block < keys)]
    block = work.draft.choices.count(
        ("plans", name, "key_block"), work.operation, default if default < keys else 0, leaner=blocks
    )
    work.draft.demands.append(per_key * (block or keys))
    if block:
        plans = [ProductPlan(format, (work.tiles // groups, 1, 1)) for format in formats]
    else:
        qk = Problem(groups, queries, keys, depth, formats[0].precision)
        pv = Problem(groups, queries, v.width, keys, formats[1].precision)
        plans = [
            choose_plan(work, f"{name}/qk", formats[0], qk),
            choose_plan(work, f"{name}/pv", formats[1], pv),
        ]
    parts = []
    for wave, span in waves:
        operands, own = (q.sliced(0, *span), k.sliced(0, *span), v.of_heads(*span)), scoring.sliced(0, *span)
        parts.append(
            _flash(wave, plans, operands, own, block) if block else _attend(wave, plans, operands, own)[0]
        )
    return concatenated(parts, 0)


def _attend(
    work: Work, plans: list[ProductPlan], operands: Operands, scoring: Scoring, rows: Layout | None = None
) -> tuple[View, str]:
    """The result, and the softmax's statistics. `rows` is a layout whose row cuts the softmax must share."""
    (first, second), (q, k, v) = plans, operands
    (groups, queries, _), keys = q.shape, k.shape[1]
    gathered = v.gather(work / "v", second, queries)
    # Unscaled scores could overflow FP16. The product applies a power of four, which changes no rounding.
    shift = max(SCALES.start - first.format.scale, min(0, (math.frexp(scoring.scale)[1] - 1) // 2))
    scores = multiply(work / "qk", first, q, k, keys, shift)
    layouts = [evolve(rows, columns=(0, keys))] if rows else _bands(work, groups, queries, keys)
    remaining = evolve(scoring, scale=scoring.scale / 4.0**shift)
    probabilities = _softmax(work / "softmax", scores, layouts, second.format, remaining)
    values = work.draft.view(gathered) if v.is_turned else transposition.swap(work / "v", gathered)
    mixed = multiply(work / "pv", second, probabilities, values, v.width)
    return mixed, (work / "softmax" / "statistics").site


def _bands(work: Work, groups: int, queries: int, keys: int) -> list[Layout]:
    """The workers take a row each, so a tile's rows past a multiple of six may go faster in a second call."""
    whole = by_rows(groups, queries, keys, work.tiles)
    rows, columns = widest(whole.rows), round_up(keys, 16)
    first, rest = rows - rows % _WORKERS, rows % _WORKERS
    if not (first and rest):
        return [whole]
    in_bands = cycles.softmax(first, columns) + cycles.softmax(rest, columns) + PHASE
    path = ("plans", evolve(work, coordinates=()).name, "bands")
    if not work.pick(path, bool(in_bands < cycles.softmax(rows, columns)), (True, False)):
        return [whole]
    edge = first * whole.counts["r"]
    return [by_rows(groups, count, keys, work.tiles) for count in (edge, queries - edge)]


def _softmax(work: Work, scores: View, layouts: list[Layout], format: Format, scoring: Scoring) -> View:
    """Each layout is for the next band of queries. All are gathered in one phase."""
    calls, start = [], 0
    for index, layout in enumerate(layouts):
        band, stop = work.at(index) if index else work, start + layout.rows[-1]
        own = scoring.sliced(1, start, stop)
        operands = [(band / "scores").fetch(scores.sliced(1, start, stop), layout)]
        for role, view in ("mask", own.mask), ("padding", own.padding):
            if view:
                wanted = beside(layout, one_row=True) if view.shape[1] == 1 else layout
                operands.append((band / role).fetch(view, wanted))
        mask_rows = own.mask.shape[1] if own.mask else 0
        kernel = kernels.softmax(format.precision, mask_rows, bool(own.padding), own.diagonal is not None)
        arguments = {"multiplier": own.scale, "diagonal": own.diagonal or 0}
        calls.append(
            partial(band.compute, kernel, operands, layout, format.precision, format.scale, arguments)
        )
        start = stop
    return concatenated([work.draft.view(call()) for call in calls], 1)


def _flash(work: Work, plans: list[ProductPlan], operands: Operands, scoring: Scoring, block: int) -> View:
    """Each tile keeps its queries, and merges each block's result into an FP32 state."""
    (q, k, v), format = operands, plans[0].format
    (groups, queries, depth), keys, width = q.shape, k.shape[1], v.width
    layout = by_rows(groups, queries, depth, groups * plans[0].grid[0])
    (resident,) = deliver(Operand(work / "queries", q, layout, format.precision, format.scale))
    state_layout = evolve(layout, columns=(0, round_up(width, 16) + 2))
    state: list[str] = []
    for index, start in enumerate(range(0, keys, block)):
        stop = min(keys, start + block)
        part = work.draft.view(resident), k.sliced(1, start, stop), v.of_keys(start, stop)
        mixed, statistics = _attend(work.at(index), plans, part, scoring.sliced(2, start, stop), layout)
        merging, first = [mixed.sources[0], statistics, *state], {"first": not state}
        state = [
            (work.at(index) / "merge").compute(kernels.MERGE, merging, state_layout, "fp32", arguments=first)
        ]
    finished = (work / "finish").compute(kernels.FINISH, state, evolve(layout, columns=(0, width)))
    return work.draft.view(finished)
