"""Sums and maxima across whole matrices, element by element."""

from typing import Any

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip import cycles, kernels
from ipubuild.ipu.chip.chip import ceil_div
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.mid.layout import Layout
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.spreading import cheapest
from ipubuild.ipu.compiler.plan.lower.views import View, view_of
from ipubuild.ipu.compiler.plan.prices import (
    Shard,
    lane,
    sending_on,
)

_DEEPEST = 64  # More matrices than this are reduced in groups first, on more tiles.


def reduced(work: Work, stack: View, maximum: bool, multiplier: float, precision: Precision) -> View:
    """`stack[N, R, C]` to [R, C]. Partial sums are kept as means, which FP16 can always hold."""
    (depth, rows, columns), given = stack.shape, work.draft.precision_of(stack)
    if depth > _DEEPEST:
        groups = ceil_div(depth, _DEEPEST)
        each = ceil_div(depth, groups)
        filled = np.append(np.arange(depth), np.full(groups * each - depth, 0 if maximum else -1))
        share = 1 if maximum else 1 / each
        grouped = stack.taken(0, filled).reshaped(each, groups * rows, columns)
        partial = reduced(work, grouped, maximum, share, "fp32" if "fp32" in (given, precision) else "fp16")
        further = partial.reshaped(groups, rows, columns)
        return reduced(work / "further", further, maximum, multiplier / share, precision)

    def cost(piece: Shard) -> Any:
        """At worst, each row comes from another tile."""
        summing = cycles.partial_sum(piece.size, depth + 1)
        return depth * lane(piece, Shard(1, 16)) + summing + sending_on(piece)

    pieces = cheapest(Layout((0, rows), (0, columns)), work.tiles, cost)
    stacked = (work / "stacked").copy(stack, evolve(pieces, groups=depth, stack=depth))
    arguments = {"count": depth, "multiplier": multiplier}
    kernel = kernels.in_fp32(
        kernels.stack(maximum), ["x"] * (given == "fp32") + ["out"] * (precision == "fp32")
    )
    result = (work / "stack").compute(kernel, [stacked], pieces, precision, arguments=arguments)
    return view_of(result, (rows, columns))
