"""The softmax of attention's scores, with its masks."""

from collections.abc import Callable
from functools import partial

import numpy as np
from attrs import evolve, frozen

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.mid.layout import Layout, widest
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.spreading import beside, by_rows
from ipubuild.ipu.compiler.plan.lower.views import View, concatenated
from ipubuild.ipu.compiler.plan.prices import (
    PHASE,
    Shard,
    largest_shard,
    sending_on,
)
from ipubuild.ipu.compiler.plan.setting import Format

_WORKERS = 6

Band = tuple[Ints, Layout]  # Some queries of each head, and where their scores go.


@frozen
class Scoring:
    """With a `diagonal`, query i sees the keys up to i + diagonal. A mask has a matrix for each head."""

    scale: float
    diagonal: int | None = None
    mask: View | None = None
    padding: View | None = None

    @property
    def hides(self) -> bool:
        return bool(self.mask or self.padding or self.diagonal is not None)

    def taken(self, axis: int, indices: Ints) -> "Scoring":
        """For some heads (axis 0), queries (1) or keys (2). With a diagonal, they must be consecutive."""
        mask, padding = (
            each.taken(axis, indices) if each and (axis != 1 or each.shape[1] > 1) else each
            for each in (self.mask, self.padding)
        )
        diagonal = None if self.diagonal is None else self.diagonal + (0, 1, -1)[axis] * int(indices[0])
        return Scoring(self.scale, diagonal, mask, padding)


def softmax(work: Work, scores: View, format: Format, scoring: Scoring, rows: Layout | None) -> View:
    """`rows` is a layout whose row cuts it must share."""
    heads, queries, keys = scores.shape
    if rows:
        return _in_bands(
            work, scores, format, scoring, [(np.arange(queries), evolve(rows, columns=(0, keys)))]
        )
    is_alike = (
        scoring.diagonal is None and not scoring.padding and (not scoring.mask or scoring.mask.shape[1] > 1)
    )
    whole, flat = by_rows(heads, queries, keys, work.tiles), by_rows(1, heads * queries, keys, work.tiles)
    if is_alike and _cycles(work, scores, flat) < _cycles(work, scores, whole):
        # A tile may then have rows of two heads, so that none is idle.
        scores, mask = scores.reshaped(1, -1, keys), scoring.mask and scoring.mask.reshaped(1, -1, keys)
        scoring = evolve(scoring, mask=mask)
    return _in_bands(work, scores, format, scoring, _bands(work, scores, scoring)).reshaped(
        heads, queries, keys
    )


def _cycles(work: Work, scores: View, layout: Layout) -> int:
    return min(
        _in_calls(work, scores, layout, heights) for heights in ([widest(layout.rows)], _heights(layout))
    )


def _heights(layout: Layout) -> list[int]:
    """A tile's rows in each band: a multiple of the workers, and the rest."""
    rows = widest(layout.rows)
    return [each for each in (rows - rows % _WORKERS, rows % _WORKERS) if each]


def _in_calls(work: Work, scores: View, layout: Layout, heights: list[int]) -> int:
    """The cycles of calls on so many rows, with the coming and going of scores that are not there already."""
    columns, present = largest_shard(layout).columns, work.draft.layout_of(scores)
    total = sum(cycles.softmax(rows, columns) for rows in heights)
    if len(heights) > 1 or present != layout.canonical():
        received = sum(sending_on(Shard(rows, columns)) for rows in heights)
        sent = sending_on(largest_shard(present)) if present else 0
        total += 2 * (PHASE + max(received, sent))
    return int(total)


def _bands(work: Work, scores: View, scoring: Scoring) -> list[Band]:
    """The workers take a row each, so a tile's rows past a multiple of six may go faster in a second call."""
    groups, queries, keys = scores.shape
    whole, every = by_rows(groups, queries, keys, work.tiles), np.arange(queries)
    (first, *rest), path = (
        _heights(whole),
        ("plans", evolve(work, role=work.role[:-1], coordinates=()).name, "bands"),
    )
    apart, together = (_in_calls(work, scores, whole, each) for each in ([first, *rest], [first + sum(rest)]))
    if not rest or not work.pick(path, apart < together, (True, False)):
        return [(every, whole)]
    # Each tile keeps its own rows, so that the second call's short transfers are shared among all readers.
    # Causal attention needs each call's queries to be consecutive.
    starts = np.array(whole.rows[:-1]) if scoring.diagonal is None else first * np.arange(whole.counts["r"])
    most = np.add.outer(starts, np.arange(first)).ravel()
    return [
        (each, by_rows(groups, len(each), keys, work.tiles)) for each in (most, np.setdiff1d(every, most))
    ]


def _in_bands(work: Work, scores: View, format: Format, scoring: Scoring, bands: list[Band]) -> View:
    """All the bands are gathered in one phase."""
    calls: list[Callable[[], str]] = []
    for index, (queries, layout) in enumerate(bands):
        band, own = work.at(index) if index else work, scoring.taken(1, queries)
        operands = [(band / "scores").fetch(scores.taken(1, queries), layout)]
        for role, view in ("mask", own.mask), ("padding", own.padding):
            if view:
                wanted = beside(layout, one_row=True) if view.shape[1] == 1 else layout
                operands.append((band / role).fetch(view, wanted))
        mask_rows = own.mask.shape[1] if own.mask else 0
        fp32_mask = own.mask is not None and work.draft.precision_of(own.mask) == "fp32"
        kernel = kernels.softmax(
            format.precision, mask_rows, bool(own.padding), own.diagonal is not None, fp32_mask
        )
        arguments = {"multiplier": own.scale, "diagonal": own.diagonal or 0}
        calls.append(
            partial(band.compute, kernel, operands, layout, format.precision, format.scale, arguments)
        )
    results = concatenated([work.draft.view(call()) for call in calls], 1)
    return results.taken(1, np.argsort(np.concatenate([queries for queries, _ in bands])))
