"""Chooses the kernel launches for the spans that a tile copies to itself."""

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.geometry import Spans, enumerate_runs


def launches(spans: Spans, same_root: bool) -> Spans:
    """Only a copy between two backing roots may be sorted by destination, and only to save launches."""
    orders = [np.argsort(spans.destination, kind="stable")]
    orders += [] if same_root else [np.lexsort([spans.destination_offset, spans.destination])]
    best = min((_coalesce(spans.select(order)) for order in orders), key=lambda each: len(each.size))
    dense = (best.source_stride == best.size) & (best.destination_stride == best.size)
    size, rows = np.where(dense, best.size * best.rows, best.size), np.where(dense, 1, best.rows)
    # A strided launch gives each of six workers its own rows, so a few long rows are better sent one by one.
    offsets = best.source_offset | best.destination_offset | best.source_stride | best.destination_stride
    are_few_and_long = (rows < 6) & (rows * size > 512) & ((size | offsets) % 8 == 0)
    return _unroll(evolve(best, size=size, rows=rows), are_few_and_long)


def _unroll(spans: Spans, chosen: Ints) -> Spans:
    """Gives each row of the chosen spans a span of its own."""
    parent, nth = enumerate_runs(np.where(chosen, spans.rows, 1))
    each = spans.select(parent)
    return evolve(
        each,
        source_offset=each.source_offset + nth * each.source_stride,
        destination_offset=each.destination_offset + nth * each.destination_stride,
        rows=np.where(chosen, 1, spans.rows)[parent],
    )


def _coalesce(spans: Spans) -> Spans:
    """Joins neighbours of one length at constant strides. Only the source may stay where it is."""
    steps = np.diff([spans.source_offset, spans.destination_offset], prepend=0)
    alike = ~np.diff([spans.destination, spans.size, spans.rows], prepend=-1).any(axis=0)
    linked = alike & (spans.rows == 1) & (steps[0] >= 0) & (steps[1] > 0)
    turns = linked & np.roll(linked, 1) & np.diff(steps, prepend=0).any(axis=0)
    # The second span of a launch sets its strides, so only every other turn in a row starts a launch.
    index = np.arange(len(turns))
    turns &= (index - np.maximum.accumulate(np.where(turns, 0, index))) % 2 == 1
    starts = np.flatnonzero(~linked | turns)
    members = np.diff(starts, append=len(turns))
    first, strides = spans.select(starts), steps[:, np.minimum(starts + 1, len(turns) - 1)]
    return evolve(
        first,
        rows=first.rows * members,
        source_stride=np.where(members > 1, strides[0], first.source_stride),
        destination_stride=np.where(members > 1, strides[1], first.destination_stride),
    )
