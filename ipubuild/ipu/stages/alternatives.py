"""Estimates what each other choice of the planner would cost, for `sites:T`."""

from functools import partial

from attrs import frozen

from ipubuild.core.declare.results import Memo, progress
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.recipe import Recipe, shown
from ipubuild.ipu.compiler.search.problem import Problem
from ipubuild.ipu.compiler.search.shares import Share, counted
from ipubuild.ipu.stages.expand import kept_geometry
from ipubuild.ipu.stages.plan import Planning


@frozen
class Estimate:
    cycles: int
    size: int


@frozen
class Alternatives:
    """By a decision's path, one for each of its other values. None stands for one that cannot be planned."""

    present: Estimate | None
    others: dict[str, list[Estimate | None]]


def estimate(planning: Planning, share: Share, memo: Memo) -> Alternatives:
    """Only those of one share of the decisions. The first share also has the present plan's."""
    planned, others = planning.planned(drop_stale=True), {}
    decisions = [(path, made) for path, made in planned.decisions.items() if made.others or made.leaner]
    with kept_geometry(memo) as geometry:
        problem = Problem(planning.graph, planning.machine, planning.scales, geometry)
        present = None if share.index else _estimate(problem, planned.recipe)
        for path, made in counted(share.of(decisions), partial(progress, what="choices")):
            recipes = [planned.recipe.edited({path: value}) for value in (*made.others, *made.leaner)]
            others[shown(path)] = [_estimate(problem, recipe) for recipe in recipes]
    return Alternatives(present, others)


def _estimate(problem: Problem, recipe: Recipe) -> Estimate | None:
    tried = problem.tried(recipe)
    return tried and Estimate(tried[1], int(memory(tried[0].mid).max()))
