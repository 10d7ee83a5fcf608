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
from ipubuild.compiler.plan.views import View, concatenated
from ipubuild.errors import BuildError
from ipubuild.target.calls import Kernel
from ipubuild.target.chip import ceil_div, round_up
from ipubuild.target.formats import Precision, panel_width

_MOST_PASSES = 64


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


def choose_format(work: Work, name: str, prefer_fp8: bool, offer_fp8: bool = False) -> Format:
    """`name` is the product's, in recipes and in scales."""
    draft, path = work.draft, ("plans", name, "precision")
    default: Precision = "fp8" if prefer_fp8 and draft.machine.precision == "fp8" else "fp16"
    options: tuple[Precision, ...] = ("fp16", "fp8") if offer_fp8 and name in draft.scales else ()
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
    left, right = problem.saved_by_pairing(np.array(grid))
    return ProductPlan(
        format,
        grid,
        choices.pick(("plans", name, "paired"), work.operation, "right" if right > left else "left"),
    )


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
    """`left[..., K]` times the transpose of `right[C, K]`. To save memory, its rows can take turns."""
    rows, (columns, inner), path = left.rows, right.shape, ("plans", work.operation, "passes")
    passes = work.draft.choices.pick(path, work.operation, 1)
    if not 1 <= passes <= min(rows, _MOST_PASSES):
        raise RecipeError(path, f"is {passes}. It must be from 1 to {min(rows, _MOST_PASSES)}.")
    plan = choose_plan(work, work.operation, format, 1, ceil_div(rows, passes), columns, inner)
    left = left.reshaped(1, rows, inner)
    parts = [
        multiply(work.at(index) if passes > 1 else work, plan, left.sliced(1, *span), right, columns)
        for index, span in enumerate(pairwise(cut(rows, passes)))
    ]
    return concatenated([part.reshaped(-1, columns) for part in parts], 0)


def multiply(work: Work, plan: ProductPlan, left: View, right: View, columns: int) -> View:
    """`left[G, R, K]` times the transposes of `right[G, C, K]`, whose rows past `columns` are zero."""
    groups, rows, inner = left.shape
    precision, scale = plan.format.precision, plan.format.scale
    left_layout, right_layout, partials = plan.layouts(groups, rows, columns, inner)
    operands = deliver(
        Operand(work / "left", left, left_layout, precision, scale),
        Operand(work / "right", right, right_layout, precision, scale),
    )
    product = work.draft.view((work / "product").compute(Kernel("gemm", precision), operands, partials))
    if partials.groups == groups:
        return product
    pieces = spread(evolve(partials, groups=groups), work.tiles, "fp16")
    stacked = (work / "partials").copy(
        product, evolve(pieces, groups=partials.groups, stack=partials.groups // groups)
    )
    return work.draft.view((work / "sum").compute(Kernel("sum"), [stacked], pieces))
