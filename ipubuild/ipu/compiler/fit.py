"""The plans to try when placement fails."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import Planned, plan
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe

_SMALLEST_BUDGET = 8192
_REUSE = ("cast_storage", "default")


def recipes(
    graph: Graph, machine: Machine, scales: Mapping[str, int], first: Planned, shortage: Shortage
) -> Iterator[Recipe]:
    """The recipe of `first` with ever smaller budgets. Its choices stand, unless their sites have gone.

    One is passed over unless its estimate saves at least the bytes that were lacking.
    """
    planned, recipe = first, first.recipe
    enough = _peak(planned) - max(0, shortage.needed - shortage.available)
    budget, seen = planned.demand, [planned.mid]
    policies = [{}] if _REUSE in dict(recipe.entries) else [{}, {_REUSE: "ReuseIfSmaller"}]
    while shortage.cause == "values":
        # The first steps are small, as most misses are. Each plan that is tried makes the next step larger.
        if (budget := min(budget, planned.demand) * max(4, 8 - len(seen)) // 8) < _SMALLEST_BUDGET:
            return
        with suppress(BuildError):
            edits = [{("budget",): budget, **policy} for policy in policies]
            planned = min(
                (plan(graph, machine, scales, recipe.edited(edit), drop_stale=True) for edit in edits),
                key=_peak,
            )
            if _peak(planned) <= enough and planned.mid not in seen:
                seen.append(planned.mid)
                yield planned.recipe


def _peak(planned: Planned) -> int:
    return int(memory(planned.mid).max())
