"""Attention, with all its scores at once (materialised) or a block of keys at a time (flash)."""

import math

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.chip import Ints, ceil_div, round_up
from ipubuild.ipu.chip.formats import BYTES, SCALES
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.plan.grids import Problem
from ipubuild.ipu.compiler.plan.lower import transposition
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.operands import Operand, deliver, source_of
from ipubuild.ipu.compiler.plan.lower.products import ProductPlan, choose_plan, multiply
from ipubuild.ipu.compiler.plan.lower.softmax import Scoring, softmax
from ipubuild.ipu.compiler.plan.lower.spreading import by_rows
from ipubuild.ipu.compiler.plan.lower.views import View, concatenated
from ipubuild.ipu.compiler.plan.prices import (
    Shard,
)
from ipubuild.ipu.compiler.remembering import remembered

_KEY_BLOCKS = (512, 256, 128, 64)


@frozen
class Values:
    """`[heads, keys, width]`, or if it `is_turned`, `[heads, width, keys]` in whole panels of keys."""

    view: View
    is_turned: bool = False

    @property
    def width(self) -> int:
        return self.view.shape[1 if self.is_turned else 2]

    def in_whole_panels(self) -> tuple["Values", Ints]:
        """With its rows repeated to fill panels, and for each head the first of its own.

        Each head's result then lies in its panels as it will beside the other heads'.
        """
        heads, width, padded = self.view.shape[0], self.width, round_up(self.width, 16)
        leads = np.arange(heads) * width % 16
        if not (self.is_turned and _suit(leads, width)):
            return self, 0 * leads
        rows = (np.arange(padded) - leads[:, None]) % width
        return evolve(self, view=self.view.taken_by_group(1, rows)), leads

    def of_heads(self, start: int, stop: int) -> "Values":
        return evolve(self, view=self.view.sliced(0, start, stop))

    def of_keys(self, start: int, stop: int) -> "Values":
        if self.is_turned:
            stop = min(self.view.shape[2], start + round_up(stop - start, 16))
        return evolve(self, view=self.view.sliced(2 if self.is_turned else 1, start, stop))


Operands = tuple[View, View, Values]


def attention(work: Work, q: View, k: View, v: Values, scoring: Scoring) -> View:
    """Each of q, k and v has a matrix for each head."""
    width = v.width
    (q, k), (v, leads) = _in_whole_panels(q, k), v.in_whole_panels()
    name, (heads, queries, depth), keys = work.name, q.shape, k.shape[1]
    waves = transposition.waves(work, heads)
    groups = waves[0][1][1]
    formats = [work.choose_format(f"{name}/{part}", False) for part in ("qk", "pv")]
    # A tile holds its rows of scores twice over, as it gathers them and as it takes their softmax.
    mask_bytes = BYTES[work.draft.precision_of(scoring.mask)] if scoring.mask else 0
    per_key = (5 + mask_bytes) * ceil_div(queries, work.tiles // groups)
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
        scores = Shard(ceil_div(groups * queries, work.tiles), keys)
        first, second, third = (source_of(work.draft, each, heads) for each in (q, k, v.view))
        plans = [
            choose_plan(work, f"{name}/qk", formats[0], qk, [first, second]),
            choose_plan(work, f"{name}/pv", formats[1], pv, [scores, third if v.is_turned else None]),
        ]
    parts = []
    for wave, span in waves:
        operands, own = (
            (q.sliced(0, *span), k.sliced(0, *span), v.of_heads(*span)),
            scoring.taken(0, np.arange(*span)),
        )
        parts.append(
            _flash(wave, plans, operands, own, block) if block else _attend(wave, plans, operands, own)[0]
        )
    mixed = concatenated(parts, 0)
    return mixed.taken_by_group(2, np.add.outer(leads, np.arange(width))) if width < v.width else mixed


@remembered
def _in_whole_panels(q: View, k: View) -> tuple[View, View]:
    """Heads that start inside panels would be copied a row at a time, so each keeps its place in its panels.

    The queries take their neighbours' columns along, and the keys have zeros there.
    """
    depth, columns = q.shape[-1], q.table[..., 2]
    leads, padded = columns[:, 0, 0] % 16, round_up(depth, 16)
    is_regular = q.width == depth and (columns[..., 0] % 16 == leads[:, None]).all()
    # The heads must fill whole panels, so that no other column is taken.
    is_filled = columns.min() % 16 == (columns.max() + depth) % 16 == 0
    if not (is_regular and is_filled and _suit(leads, depth)):
        return q, k
    table, places = q.table.copy(), np.arange(padded) - leads[:, None]
    table[..., 2] -= leads[:, None, None]
    return View(q.sources, table, padded), k.taken_by_group(
        2, np.where((places < 0) | (places >= depth), -1, places)
    )


def _suit(leads: Ints, width: int) -> bool:
    """Whether some heads start inside panels, on a word, and need no further panel for that."""
    return bool(leads.any() and width % 2 == 0 and leads.max() + width <= round_up(width, 16))


def _attend(
    work: Work, plans: list[ProductPlan], operands: Operands, scoring: Scoring, rows: Layout | None = None
) -> tuple[View, str]:
    """The result, and the softmax's statistics. `rows` is a layout whose row cuts the softmax must share."""
    (first, second), (q, k, v) = plans, operands
    keys = k.shape[1]
    gathered = None if v.is_turned else transposition.gather(work / "v", v.view)
    # Unscaled scores could overflow FP16. The product applies a power of four, which changes no rounding.
    shift = max(SCALES.start - first.format.scale, min(0, (math.frexp(scoring.scale)[1] - 1) // 2))
    scores = multiply(work / "qk", evolve(first, unchecked=scoring.hides), q, k, keys, shift)
    scoring = evolve(scoring, scale=scoring.scale / 4.0**shift)
    probabilities = softmax(work / "softmax", scores, second.format, scoring, rows)
    values = transposition.swap(work / "v", gathered) if gathered else v.view
    mixed = multiply(work / "pv", second, probabilities, values, v.width)
    return mixed, (work / "softmax" / "statistics").site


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
        mixed, statistics = _attend(
            work.at(index), plans, part, scoring.taken(2, np.arange(start, stop)), layout
        )
        merging, first = [mixed.sources[0], statistics, *state], {"first": not state}
        state = [
            (work.at(index) / "merge").compute(kernels.MERGE, merging, state_layout, "fp32", arguments=first)
        ]
    finished = (work / "finish").compute(kernels.FINISH, state, evolve(layout, columns=(0, width)))
    return work.draft.view(finished)
