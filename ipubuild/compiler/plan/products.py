"""Matrix products on a grid of tiles, with a distributed sum when the inner axis is cut."""

import math
from itertools import pairwise

import numpy as np
from attrs import evolve, frozen

from ipubuild.compiler.mid.layout import Layout, cut
from ipubuild.compiler.plan.choices import RecipeError
from ipubuild.compiler.plan.draft import Work
from ipubuild.compiler.plan.grids import Grid, Problem
from ipubuild.compiler.plan.operands import Operand, deliver
from ipubuild.compiler.plan.spreading import spread
from ipubuild.compiler.plan.transposition import waves
from ipubuild.compiler.plan.views import View, concatenated
from ipubuild.errors import BuildError
from ipubuild.target import kernels
from ipubuild.target.chip import ceil_div, round_up
from ipubuild.target.formats import Precision, panel_width

_MOST_PASSES = 64
_USUAL_PASSES = (1, 2, 3, 4, 6, 8)


@frozen
class Format:
    precision: Precision
    scale: int


@frozen
class ProductPlan:
    """`paired` names the operand that neighbouring tiles share, and so can receive at twice the rate."""

    format: Format
    grid: Grid
    paired: str = "left"

    def layouts(self, groups: int, rows: int, columns: int, inner: int) -> tuple[Layout, Layout, Layout]:
        """Those of the left operand, the right operand and the partial products."""
        down, deep = cut(rows, self.grid[0]), cut(inner, self.grid[2], panel_width(self.format.precision))
        across, padded = (cut(size, self.grid[1], 16) for size in (columns, round_up(columns, 16)))
        orders = ("gcrx", "gcxr", "grcx") if self.paired == "left" else ("gcxr", "gcrx", "gcrx")
        return (
            Layout(down, deep, groups, len(across) - 1, order=orders[0]),
            Layout(padded, deep, groups, len(down) - 1, order=orders[1]),
            Layout(down, across, groups * (len(deep) - 1), order=orders[2]),
        )


def choose_format(work: Work, name: str, prefer_fp8: bool) -> Format:
    """`name` is the product's, in recipes and in scales."""
    draft, path = work.draft, ("plans", name, "precision")
    default: Precision = "fp8" if prefer_fp8 and draft.machine.precision == "fp8" else "fp16"
    options: tuple[Precision, ...] = ("fp16", "fp8") if name in draft.scales else ()
    precision = draft.choices.pick(path, work.operation, default, options)
    if precision == "fp8" and name not in draft.scales:
        if path in draft.choices.asked:
            raise RecipeError(path, 'is "fp8", which needs an fp8 rule, and a scale for this product.')
        raise BuildError(f"{name} has no FP8 scale. Run the target's calibrate task.")
    return Format(precision, draft.scales[name] if precision == "fp8" else 0)


def choose_plan(
    work: Work, name: str, format: Format, groups: int, rows: int, columns: int, inner: int
) -> ProductPlan:
    choices, problem = work.draft.choices, Problem(groups, rows, columns, inner, format.precision)
    ranked = problem.ranked(work.tiles, work.draft.budget)
    grid = choose_grid(work, name, ranked, problem.units, work.tiles // groups)
    work.draft.demands.append(int(problem.held(grid)))
    left, right = problem.saved_by_pairing(np.array(grid))
    sides = ("left", "right") if grid[0] > 1 and grid[1] > 1 else ()
    paired = choices.pick(
        ("plans", name, "paired"), work.operation, "right" if right > left else "left", sides
    )
    return ProductPlan(format, grid, paired)


def choose_grid(work: Work, name: str, ranked: list[Grid], units: Grid, tiles: int) -> Grid:
    path = ("plans", name, "grid")
    grid = work.draft.choices.pick(path, work.operation, ranked[0], ranked)
    if len(grid) != len(units) or not all(
        1 <= parts <= most for parts, most in zip(grid, units, strict=True)
    ):
        raise RecipeError(
            path, f"is {list(grid)}. It must have {len(units)} counts, from 1 up to {list(units)}."
        )
    if math.prod(grid) > tiles:
        raise RecipeError(path, f"is {list(grid)}, which takes {math.prod(grid)} tiles of {tiles}.")
    return grid


def dense(work: Work, format: Format, left: View, right: View) -> View:
    """`left[..., K]` times the transpose of `right[C, K]`. Or they are [G, R, K] and [G, C, K].

    To save memory, the rows can take turns.
    """
    *groups, columns, inner = right.shape
    left = left.reshaped(math.prod(groups), -1, inner)
    turns, rows = waves(work, left.shape[0]), left.shape[1]
    problem = Problem(turns[0][1][1], rows, columns, inner, format.precision)
    passes = _choose_passes(work, problem)
    plan = choose_plan(work, work.name, format, problem.groups, ceil_div(rows, passes), columns, inner)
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
        return int(part.held(part.ranked(work.tiles, draft.budget)[0]))

    default = 1
    if draft.choices.asked.get(("budget",)) is not None:
        enough = max(draft.budget, held(options[-1]) * 9 // 8)
        default = next(count for count in options if held(count) <= enough)
    passes = draft.choices.pick(path, work.operation, default, leaner=options)
    if not 1 <= passes <= most:
        raise RecipeError(path, f"is {passes}. It must be from 1 to {most}.")
    return passes


def multiply(work: Work, plan: ProductPlan, left: View, right: View, columns: int, shift: int = 0) -> View:
    """4^shift x `left[G, R, K]` x the transposes of `right[G, C, K]`, whose rows past `columns` are zero."""
    groups, rows, inner = left.shape
    precision, scale = plan.format.precision, plan.format.scale
    left_layout, right_layout, partials = plan.layouts(groups, rows, columns, inner)
    operands = deliver(
        Operand(work / "left", left, left_layout, precision, scale),
        Operand(work / "right", right, right_layout, precision, scale),
    )
    kernel, scaling = kernels.gemm(precision), {"scale": scale + shift}
    product = work.draft.view((work / "product").compute(kernel, operands, partials, arguments=scaling))
    if partials.groups == groups:
        return product
    blocks, count = evolve(partials, groups=groups), partials.groups // groups
    tiles = max(groups, min(work.tiles, work.draft.sum_tiles.get((work / "sum").site, work.tiles)))
    if blocks.owners > tiles:
        blocks = Layout((0, rows), (0, columns), groups)
    pieces = spread(blocks, tiles, "fp16")
    stacked = (work / "partials").copy(product, evolve(pieces, groups=partials.groups, stack=count))
    return work.draft.view((work / "sum").compute(kernels.SUM, [stacked], pieces, arguments={"count": count}))
