"""Swaps the last two axes, which no copy of panels can do."""

import math

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.chip import ceil_div, round_up
from ipubuild.ipu.compiler.graph.ir import Shape
from ipubuild.ipu.compiler.mid.layout import Layout, cut
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.views import View


def gather(work: Work, view: View) -> str:
    """Puts `view[G, R, C]` in small blocks that are whole panels both ways. C is padded with zeros."""
    groups, rows, columns = view.shape
    room, high, wide = work.tiles // groups, ceil_div(rows, 16), ceil_div(columns, 16)
    across = min(
        range(1, min(room, wide) + 1), key=lambda parts: ceil_div(wide, parts) * ceil_div(high, room // parts)
    )
    layout = Layout(cut(rows, room // across, 16), cut(round_up(columns, 16), across, 16), groups)
    return (work / "gather").fetch(view, layout)


def swap(work: Work, gathered: str) -> View:
    blocks, precision = work.draft.values[gathered].layout, work.draft.values[gathered].precision
    kernel = kernels.in_fp32(kernels.TRANSPOSE, kernels.TRANSPOSE.operands * (precision == "fp32"))
    layout = evolve(blocks, rows=blocks.columns, columns=blocks.rows, order="gcrx")
    return work.draft.view((work / "transpose").compute(kernel, [gathered], layout, precision))


def transpose(work: Work, view: View, axes: Shape) -> View:
    last = len(axes) - 1
    if axes[last] == last:
        return view.permuted(*axes[:-1])
    others = [axis for axis in range(last) if axis != axes[last]]
    *outer, rows, columns = (view.shape[axis] for axis in (*others, axes[last], last))
    matrices = view.permuted(*others, axes[last]).reshaped(math.prod(outer), rows, columns)
    if matrices.shape[0] > work.tiles:
        swapped = _as_one(work, matrices)
    else:
        swapped = swap(work, gather(work, matrices))
    swapped = swapped.sliced(1, 0, columns).reshaped(*outer, columns, rows)
    return swapped.permuted(*([*others, last].index(axis) for axis in axes[:-1]))


def _as_one(work: Work, matrices: View) -> View:
    """More matrices than there are tiles go as one, each padded to whole panels of the result."""
    groups, rows, columns = matrices.shape
    height = round_up(rows, 16)
    tall = matrices.taken(1, np.append(np.arange(rows), np.full(height - rows, -1))).reshaped(1, -1, columns)
    return swap(work, gather(work, tall)).reshaped(-1, groups, height).sliced(2, 0, rows).permuted(1, 0)


def waves(work: Work, groups: int) -> list[tuple[Work, tuple[int, int]]]:
    """Each group needs a tile of its own, so when there are too few, ranges of groups take turns."""
    size = ceil_div(groups, ceil_div(groups, work.tiles))
    spans = [(start, min(groups, start + size)) for start in range(0, groups, size)]
    return [(work.at(index) if len(spans) > 1 else work, span) for index, span in enumerate(spans)]
