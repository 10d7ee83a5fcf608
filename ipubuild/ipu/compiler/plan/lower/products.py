"""Matrix products on a grid of tiles, with a distributed sum when the inner axis is cut."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from attrs import astuple, evolve, frozen

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.chip import ceil_div, round_up
from ipubuild.ipu.chip.formats import panel_width
from ipubuild.ipu.compiler.mid.layout import Layout, cut
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.grids import Grid, Problem
from ipubuild.ipu.compiler.plan.lower.deferred import Deferred
from ipubuild.ipu.compiler.plan.lower.draft import Work
from ipubuild.ipu.compiler.plan.lower.operands import Operand, Route, deliver, source_of, wish_of
from ipubuild.ipu.compiler.plan.lower.sums import Sum
from ipubuild.ipu.compiler.plan.lower.transposition import waves
from ipubuild.ipu.compiler.plan.lower.views import View, concatenated
from ipubuild.ipu.compiler.plan.prices import (
    PHASE,
    Shard,
)
from ipubuild.ipu.compiler.plan.setting import Format
from ipubuild.ipu.compiler.remembering import remembered

_MOST_PASSES = 64
_USUAL_PASSES = (1, 2, 3, 4, 6, 8)


@frozen
class ProductPlan:
    """`paired` names the operand that neighbouring tiles share, and so can receive at twice the rate.

    If it is `unchecked`, its reader must look for overflows.
    """

    format: Format
    grid: Grid
    paired: str = "left"
    unchecked: bool = False

    @remembered
    def layouts(self, problem: Problem) -> tuple[Layout, Layout, Layout]:
        """Those of the left operand, the right operand and the partial products."""
        groups, rows, columns, inner = astuple(problem)[:4]
        down, deep = cut(rows, self.grid[0]), cut(inner, self.grid[2], panel_width(self.format.precision))
        across, padded = (cut(size, self.grid[1], 16) for size in (columns, round_up(columns, 16)))
        orders = ("gcrx", "gcxr", "grcx") if self.paired == "left" else ("gcxr", "gcrx", "gcrx")
        return (
            Layout(down, deep, groups, len(across) - 1, order=orders[0]),
            Layout(padded, deep, groups, len(down) - 1, order=orders[1]),
            Layout(down, across, groups * (len(deep) - 1), order=orders[2]),
        )


def choose_plan(
    work: Work, name: str, format: Format, problem: Problem, sources: Sequence[Deferred | Shard | None] = ()
) -> ProductPlan:
    """Each of the best grids is charged for bringing the operands from `sources`, or for making them."""
    budget, role = work.draft.budget, name.removeprefix(work.operation).split("/")[1:]

    def plan_of(grid: Grid) -> ProductPlan:
        return ProductPlan(format, grid, "right" if problem.price(grid).shares_right else "left")

    def cost(grid: Grid) -> tuple[int, int]:
        held, total, ideal, _ = problem.price(grid)
        for source, blocks, least in zip(sources, plan_of(grid).layouts(problem), ideal, strict=False):
            if isinstance(source, Deferred):
                total += source.cheapest(wish_of(work, blocks, format.precision)) - least
            elif source:
                route = Route(source, blocks, work.tiles, format.precision, False)
                total += min(route.direct, route.packed) - least
        return max(0, held - budget), total

    ranked = problem.ranked(work.tiles, budget)
    # Packing can make up for any source, so only the grids that are close to the first need be weighed.
    alone = np.array([problem.price(grid).cycles for grid in ranked])
    close = np.flatnonzero(alone <= alone[0] + 2 * PHASE)[-1] + 1
    if any(sources) and close > 1:
        ranked[:close] = sorted(ranked[:close], key=cost)
    names_sum = work.draft.choices.names_sum(work.operation, *role)
    preferred = problem.ranked(work.tiles, budget, True)[0] if names_sum and ranked[0][2] == 1 else ()
    plan = plan_of(grid := work.choose_grid(name, ranked, problem.units, problem.groups, preferred))
    work.draft.demands.append(problem.price(grid).held)
    sides = ("left", "right") if grid[0] > 1 and grid[1] > 1 else ()
    return evolve(plan, paired=work.pick(("plans", name, "paired"), plan.paired, sides))


def dense(work: Work, format: Format, rows: int, left: View | Deferred, right: View) -> View | Sum:
    """`rows` rows of `left` times the transpose of `right[C, K]`. Or they are [G, R, K] and [G, C, K].

    To save memory, the rows can take turns.
    """
    *groups, columns, inner = right.shape
    turns, rows = waves(work, math.prod(groups)), rows // math.prod(groups)
    allowance = work.draft.setting.allowance if work.draft.is_parameter(right) and not groups else 0
    problem = Problem(turns[0][1][1], rows, columns, inner, format.precision, allowance)
    passes = _choose_passes(work, problem)
    is_whole, problem = passes == 1 and not groups, evolve(problem, rows=ceil_div(rows, passes))
    source = left if isinstance(left, Deferred) else source_of(work.draft, left, 1)
    plan = choose_plan(work, work.name, format, problem, [source] if is_whole else [])
    if isinstance(left, Deferred):
        left = left.view(wish_of(work, plan.layouts(problem)[0], format.precision) if is_whole else None)
    left = left.reshaped(math.prod(groups), rows, inner)
    if is_whole:
        return partial_products(work, plan, left, right, columns)
    results = []
    for wave, span in turns:
        x, y = left.sliced(0, *span), right.sliced(0, *span) if groups else right
        parts = [
            multiply(wave.at(index) if passes > 1 else wave, plan, x.sliced(1, *some), y, columns)
            for index, some in enumerate(pairwise(cut(rows, passes)))
        ]
        results.append(concatenated(parts, 1))
    return concatenated(results, 0)


def _choose_passes(work: Work, problem: Problem) -> int:
    """One, unless the recipe has a budget that no grid keeps to."""
    draft, path, most = work.draft, ("plans", work.name, "passes"), min(problem.rows, _MOST_PASSES)
    options = [count for count in _USUAL_PASSES if count <= most]

    def held(passes: int) -> int:
        part = evolve(problem, rows=ceil_div(problem.rows, passes))
        return part.price(part.ranked(work.tiles, draft.budget)[0]).held

    default = 1
    if draft.choices.asked.get(("budget",)) is not None:
        enough = max(draft.budget, held(options[-1]) * 9 // 8)
        default = next(count for count in options if held(count) <= enough)
    passes = work.pick(path, default, leaner=options)
    if not 1 <= passes <= most:
        raise RecipeError(path, f"is {passes}. It must be from 1 to {most}.")
    return passes


def multiply(work: Work, plan: ProductPlan, left: View, right: View, columns: int, shift: int = 0) -> View:
    """4^shift x `left[G, R, K]` x the transposes of `right[G, C, K]`, whose rows past `columns` are zero."""
    product = partial_products(work, plan, left, right, columns, shift)
    return product.alone.view() if isinstance(product, Sum) else product


def partial_products(
    work: Work, plan: ProductPlan, left: View, right: View, columns: int, shift: int = 0
) -> View | Sum:
    """As `multiply`, but it leaves any sum to the caller."""
    (groups, rows, inner), (precision, scale) = left.shape, astuple(plan.format)
    left_layout, _, partials = plan.layouts(problem := Problem(groups, rows, columns, inner, precision))
    # `right` may go on to the end of its last panel, where it meets the padding of `left`.
    right_layout = plan.layouts(evolve(problem, inner=right.shape[-1]))[1]
    operands = deliver(
        Operand(work / "left", left, left_layout, precision, scale),
        Operand(work / "right", right, right_layout, precision, scale),
    )
    return call_gemm(work, plan, operands, partials, shift)


def call_gemm(
    work: Work, plan: ProductPlan, operands: list[str], partials: Layout, shift: int = 0
) -> View | Sum:
    kernel, scaling = (
        kernels.gemm(plan.format.precision, plan.unchecked),
        {"scale": plan.format.scale + shift},
    )
    product = (work / "product").compute(kernel, operands, partials, arguments=scaling)
    count = work.draft.values[operands[0]].layout.counts["c"]
    return Sum(work, product, count) if count > 1 else work.draft.view(product)
