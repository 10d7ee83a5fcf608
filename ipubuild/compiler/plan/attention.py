"""Attention, with all its scores at once (materialised) or a block of keys at a time (flash)."""

import math

from attrs import evolve, frozen

from ipubuild.compiler.mid.layout import Layout
from ipubuild.compiler.plan import transposition
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.operands import Operand, deliver
from ipubuild.compiler.plan.products import Format, ProductPlan, choose_format, choose_plan, multiply
from ipubuild.compiler.plan.spreading import beside, by_rows
from ipubuild.compiler.plan.views import View, concatenated
from ipubuild.target import kernels
from ipubuild.target.chip import ceil_div, round_up
from ipubuild.target.formats import SCALES

_KEY_BLOCKS = (512, 256, 128, 64)


@frozen
class Scoring:
    """With a `diagonal`, query i sees the keys up to i + diagonal. A mask has a matrix for each head."""

    scale: float
    diagonal: int | None = None
    mask: View | None = None
    padding: View | None = None

    def sliced(self, axis: int, start: int, stop: int) -> "Scoring":
        """For some of the heads (axis 0), or of the keys (axis 2)."""
        mask, padding = (each and each.sliced(axis, start, stop) for each in (self.mask, self.padding))
        diagonal = self.diagonal if self.diagonal is None or axis == 0 else self.diagonal - start
        return Scoring(self.scale, diagonal, mask, padding)


def attention(work: Work, q: View, k: View, v: View, scoring: Scoring) -> View:
    """Each of q, k and v has a matrix for each head."""
    name, (heads, queries, depth), keys = work.name, q.shape, k.shape[1]
    waves = transposition.waves(work, heads)
    groups = waves[0][1][1]
    formats = [choose_format(work, f"{name}/{part}", False) for part in ("qk", "pv")]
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
        plans = [
            choose_plan(work, f"{name}/qk", formats[0], groups, queries, keys, depth),
            choose_plan(work, f"{name}/pv", formats[1], groups, queries, v.shape[2], keys),
        ]
    parts = []
    for wave, span in waves:
        operands, own = [x.sliced(0, *span) for x in (q, k, v)], scoring.sliced(0, *span)
        parts.append(
            _flash(wave, plans, operands, own, block) if block else _attend(wave, plans, operands, own)[0]
        )
    return concatenated(parts, 0)


def _attend(
    work: Work, plans: list[ProductPlan], operands: list[View], scoring: Scoring, rows: Layout | None = None
) -> tuple[View, str]:
    """The result, and the softmax's statistics. `rows` is a layout whose row cuts the softmax must share."""
    (first, second), (q, k, v) = plans, operands
    (groups, queries, _), keys = q.shape, k.shape[1]
    gathered = transposition.gather(work / "v", v)
    # Unscaled scores could overflow FP16. The product applies a power of four, which changes no rounding.
    shift = max(SCALES.start - first.format.scale, min(0, (math.frexp(scoring.scale)[1] - 1) // 2))
    scores = multiply(work / "qk", first, q, k, keys, shift)
    layout = evolve(rows, columns=(0, keys)) if rows else by_rows(groups, queries, keys, work.tiles)
    remaining = evolve(scoring, scale=scoring.scale / 4.0**shift)
    probabilities = _softmax(work / "softmax", scores, layout, second.format, remaining)
    mixed = multiply(work / "pv", second, probabilities, transposition.swap(work / "v", gathered), v.shape[2])
    return mixed, (work / "softmax" / "statistics").site


def _softmax(work: Work, scores: View, layout: Layout, format: Format, scoring: Scoring) -> View:
    operands, heights = [(work / "scores").fetch(scores, layout)], []
    for role, view in ("mask", scoring.mask), ("padding", scoring.padding):
        heights.append(view.shape[1] if view else 0)
        if view:
            operands.append(
                (work / role).fetch(view, beside(layout, one_row=True) if heights[-1] == 1 else layout)
            )
    kernel = kernels.softmax(format.precision, heights[0], bool(heights[1]), scoring.diagonal is not None)
    arguments = {"multiplier": scoring.scale, "diagonal": scoring.diagonal or 0}
    return work.draft.view(work.compute(kernel, operands, layout, format.precision, format.scale, arguments))


def _flash(work: Work, plans: list[ProductPlan], operands: list[View], scoring: Scoring, block: int) -> View:
    """Each tile keeps its queries, and merges each block's result into an FP32 state."""
    (q, k, v), format = operands, plans[0].format
    (groups, queries, depth), (_, keys, width) = q.shape, v.shape
    layout = by_rows(groups, queries, depth, groups * plans[0].grid[0])
    (resident,) = deliver(Operand(work / "queries", q, layout, format.precision, format.scale))
    state_layout = evolve(layout, columns=(0, round_up(width, 16) + 2))
    state: list[str] = []
    for index, start in enumerate(range(0, keys, block)):
        stop = min(keys, start + block)
        part = [work.draft.view(resident), *(x.sliced(1, start, stop) for x in (k, v))]
        mixed, statistics = _attend(work.at(index), plans, part, scoring.sliced(2, start, stop), layout)
        merging, first = [mixed.sources[0], statistics, *state], {"first": not state}
        state = [
            (work.at(index) / "merge").compute(kernels.MERGE, merging, state_layout, "fp32", arguments=first)
        ]
    return work.draft.view(
        (work / "finish").compute(kernels.FINISH, state, evolve(layout, columns=(0, width)))
    )
