"""Attention, with all its scores at once (materialised) or a block of keys at a time (flash)."""

import math

from attrs import evolve

from ipubuild.compiler.mid.layout import Layout
from ipubuild.compiler.plan import transposition
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.operands import Operand, deliver
from ipubuild.compiler.plan.products import Format, ProductPlan, choose_format, choose_plan, multiply
from ipubuild.compiler.plan.spreading import by_rows
from ipubuild.compiler.plan.views import View, concatenated
from ipubuild.target.calls import Kernel
from ipubuild.target.chip import ceil_div, round_up

_KEY_BLOCKS = (512, 256, 128, 64)


def attention(work: Work, q: View, k: View, v: View, heads: int) -> View:
    name, (batch, queries, width), keys = work.operation, q.shape, k.shape[1]
    depth = width // heads
    q, k, v = (
        x.reshaped(batch, -1, heads, depth).permuted(0, 2, 1).reshaped(batch * heads, -1, depth)
        for x in (q, k, v)
    )
    waves = transposition.waves(work, batch * heads)
    groups = waves[0][1][1]
    scoring, mixing = (choose_format(work, f"{name}/{part}", False, offer_fp8=True) for part in ("qk", "pv"))
    rows = ceil_div(queries, work.tiles // groups)
    # A tile holds its rows of scores twice over, as it gathers them and as it takes their softmax.
    fitting = [block for block in (keys, *_KEY_BLOCKS) if 5 * rows * block <= work.draft.budget]
    default = max(fitting, default=_KEY_BLOCKS[-1])
    block = work.draft.choices.count(("plans", name, "key_block"), name, default if default < keys else 0)
    if block:
        plans = [ProductPlan(format, (work.tiles // groups, 1, 1)) for format in (scoring, mixing)]
    else:
        plans = [
            choose_plan(work, f"{name}/qk", scoring, groups, queries, keys, depth),
            choose_plan(work, f"{name}/pv", mixing, groups, queries, depth, keys),
        ]
    parts = []
    for wave, span in waves:
        operands = [x.sliced(0, *span) for x in (q, k, v)]
        parts.append(_flash(wave, plans, operands, block) if block else _attend(wave, plans, operands)[0])
    return (
        concatenated(parts, 0)
        .reshaped(batch, heads, queries, depth)
        .permuted(0, 2, 1)
        .reshaped(batch, queries, width)
    )


def _attend(
    work: Work, plans: list[ProductPlan], operands: list[View], rows: Layout | None = None
) -> tuple[View, str]:
    """The result, and the softmax's statistics. `rows` is a layout whose row cuts the softmax must share."""
    (scoring, mixing), (q, k, v) = plans, operands
    (groups, queries, depth), keys = q.shape, k.shape[1]
    gathered = transposition.gather(work / "v", v)
    scores = multiply(work / "qk", scoring, q, k, keys)
    layout = evolve(rows, columns=(0, keys)) if rows else by_rows(groups, queries, keys, work.tiles)
    probabilities = _softmax(work / "softmax", scores, layout, mixing.format, 1 / math.sqrt(depth))
    mixed = multiply(work / "pv", mixing, probabilities, transposition.swap(work / "v", gathered), depth)
    return mixed, (work / "softmax" / "statistics").site


def _softmax(work: Work, scores: View, layout: Layout, format: Format, multiplier: float) -> View:
    gathered = (work / "scores").fetch(scores, layout)
    kernel = Kernel("softmax", format.precision)
    return work.draft.view(
        work.compute(kernel, [gathered], layout, format.precision, format.scale, multiplier)
    )


def _flash(work: Work, plans: list[ProductPlan], operands: list[View], block: int) -> View:
    """Each tile keeps its queries, and merges each block's result into an FP32 state."""
    (q, k, v), scoring = operands, plans[0].format
    (groups, queries, depth), keys = q.shape, k.shape[1]
    layout = by_rows(groups, queries, depth, groups * plans[0].grid[0])
    (resident,) = deliver(Operand(work / "queries", q, layout, scoring.precision, scoring.scale))
    state_layout = evolve(layout, columns=(0, round_up(depth, 16) + 2))
    state: list[str] = []
    for index, start in enumerate(range(0, keys, block)):
        part = [work.draft.view(resident), *(x.sliced(1, start, min(keys, start + block)) for x in (k, v))]
        mixed, statistics = _attend(work.at(index), plans, part, layout)
        merging = [mixed.sources[0], statistics, *state]
        state = [(work.at(index) / "merge").compute(Kernel("merge"), merging, state_layout, "fp32")]
    return work.draft.view((work / "finish").compute(Kernel("finish"), state, layout))
