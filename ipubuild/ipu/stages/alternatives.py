"""Estimates what each other choice of the planner would cost, for `sites:T`."""

from attrs import frozen

from ipubuild.core.declare.results import Memo, progress
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.recipe import Recipe, shown
from ipubuild.ipu.compiler.search.problem import Problem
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


def estimate(planning: Planning, memo: Memo) -> Alternatives:
    geometry = GeometryCache.restored(memo.data)
    problem = Problem(planning.graph, planning.machine, planning.scales, geometry)

    def of(recipe: Recipe) -> Estimate | None:
        tried = problem.tried(recipe)
        return tried and Estimate(tried[1], int(memory(tried[0].mid).max()))

    planned, others = planning.planned(drop_stale=True), {}
    decisions = {path: made for path, made in planned.decisions.items() if made.others or made.leaner}
    for done, (path, made) in enumerate(decisions.items()):
        progress(done, len(decisions), "choices")
        others[shown(path)] = [
            of(planned.recipe.edited({path: value})) for value in (*made.others, *made.leaner)
        ]
    present = of(planned.recipe)
    if geometry.misses:
        memo.data = geometry.saved()
    return Alternatives(present, others)
