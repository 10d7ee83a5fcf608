"""The plans to try when one does not fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler import tables
from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.plan.recipe import Path, Recipe

_SMALLEST_BUDGET = 8192
_REUSE = ("cast_storage", "default")


def next_recipe(
    replan: Callable[[Recipe], Planned], failures: Sequence[tuple[Recipe, Shortage]], has_casts: bool
) -> Recipe | None:
    """The recipe to try after those that have failed, if there is one worth trying."""
    recipe, shortage = failures[-1]
    if shortage.cause == "tables":
        return tables.smaller(replan, replan(recipe), shortage)
    # The plans that have lacked room for values since the last that did not are steps of one descent.
    start = max((at + 1 for at, each in enumerate(failures) if each[1].cause == "tables"), default=0)
    recipe, shortage = failures[start]
    leaner = _leaner(replan, replan(recipe), shortage, has_casts)
    return next(islice(leaner, len(failures) - start - 1, None), None)


def _leaner(
    replan: Callable[[Recipe], Planned], first: Planned, shortage: Shortage, has_casts: bool
) -> Iterator[Recipe]:
    """The recipe of `first` with nothing hoisted or resident, and then with ever smaller budgets.

    Its choices stand, unless their sites have gone. One is passed over unless its estimate saves at least the
    bytes that were lacking.
    """
    planned, recipe = first, first.recipe
    enough = _peak(planned) - max(0, shortage.needed - shortage.available)
    budget, seen = planned.demand, [planned.mid]
    may_reuse = has_casts and _REUSE not in dict(recipe.entries)
    policies: list[dict[Path, str]] = [{}, {_REUSE: "ReuseIfSmaller"}] if may_reuse else [{}]

    def within(budget: int) -> Planned:
        return min((replan(recipe.edited({("budget",): budget, **each})) for each in policies), key=_peak)

    @cache
    def is_hopeless() -> bool:
        """The smallest budget need not give the leanest plan, so it must miss by a wide margin."""
        return _peak(within(_SMALLEST_BUDGET)) > enough * 5 // 4

    operations = {made.operation for made in first.decisions.values()}
    recipe = recipe.edited({("plans", name, "hoisted"): False for name in operations})
    resident = {path: made.value for path, made in first.decisions.items() if path[0] == "resident"}
    if (
        any(resident.values())
        and _peak(without := replan(recipe.edited(dict.fromkeys(resident, False)))) <= enough
    ):
        yield without.recipe
    # The first steps are small, as most misses are. Each plan that is tried makes the next step larger.
    while (budget := min(budget, planned.demand) * max(4, 8 - len(seen)) // 8) >= _SMALLEST_BUDGET:
        with suppress(BuildError):
            planned = within(budget)
            if _peak(planned) <= enough and planned.mid not in seen:
                seen.append(planned.mid)
                yield planned.recipe
            elif _peak(planned) > enough * 5 // 4 and is_hopeless():
                return


def _peak(planned: Planned) -> int:
    return int(memory(planned.mid).max())
