"""Planning, from top to bottom."""

from collections.abc import Mapping
from contextlib import suppress

from attrs import evolve, frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.ipu.compiler.graph import inputs
from ipubuild.ipu.compiler.graph import ir as graph
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.mid.verify import verify
from ipubuild.ipu.compiler.plan import budget, donation, grouping, homes, ownership, prefetch, yields
from ipubuild.ipu.compiler.plan.choices import Choices, Decision, RecipeError
from ipubuild.ipu.compiler.plan.draft import Draft
from ipubuild.ipu.compiler.plan.recipe import Machine, Path, Recipe
from ipubuild.ipu.compiler.plan.walk import Walk
from ipubuild.ipu.compiler.weights import WeightSet
from ipubuild.ipu.package.host import Host

_NOT_IN_DIAGNOSIS = ("parallel_reductions", "reduction_groups", "disjoint_copy_sources", "cast_storage")


@frozen
class Planned:
    """`recipe` is the one that was given, in its normal form. `decisions` is all that a recipe can name.

    `demand` is the most that an operator takes of a tile. Without `rewrites`, nothing was fused or folded.
    """

    mid: Mid
    weights: dict[str, WeightSet]
    recipe: Recipe
    decisions: dict[Path, Decision]
    demand: int
    rewrites: bool


def plan(
    source: graph.Graph,
    machine: Machine,
    scales: Mapping[str, int],
    recipe: Recipe,
    *,
    diagnostic: bool = False,
    drop_stale: bool = False,
) -> Planned:
    """`drop_stale` is for a search, whose edits can leave entries that name nothing.

    The planner rewrites a graph: it fuses, folds, puts off transposes, cuts long rows and narrows grouped
    sums. A recipe may name work that this removes, as one saved by the first release can. Then the graph is
    planned as it is written. So is one whose folded weights do not fit. Failing that, a budget lets the rows
    of products take turns.
    """
    recipe = _for_diagnosis(recipe) if diagnostic else recipe
    is_strict = not (drop_stale or diagnostic)

    def attempt(rewrites: bool, budget: int | None = None) -> tuple[Planned, Choices]:
        choices = Choices(Recipe(((("budget",), budget),)).edited(dict(recipe.entries)), machine.tiles)
        return _plan(source, machine, scales, choices, diagnostic, rewrites), choices

    try:
        planned, choices = attempt(rewrites=True)
    except (RecipeError, NoRoom) as error:
        for fallback in (False, None), (True, TENSOR_BYTES // 2):
            with suppress(BuildError):
                planned, choices = attempt(*fallback)
                break
        else:
            raise error
        if isinstance(error, RecipeError) and error.path in choices.unused() and is_strict:
            raise  # The entry was meant for the first plan.
    else:
        with suppress(BuildError):
            if choices.unused() and not diagnostic:
                other = attempt(rewrites=False)
                planned, choices = min((planned, choices), other, key=lambda each: len(each[1].unused()))
    if is_strict:
        choices.refuse_unused()
    return planned


def _plan(
    source: graph.Graph,
    machine: Machine,
    scales: Mapping[str, int],
    choices: Choices,
    diagnostic: bool,
    rewrites: bool,
) -> Planned:
    given = {each.name: each for each in inputs.described(source, computed=True)}
    room = budget.of(source, machine, rewrites)

    def walked(sum_tiles: Mapping[str, int]) -> tuple[Draft, Mid]:
        choices.made.clear()
        present = max(0, choices.asked.get(("budget",)) or room)
        asked = choices.count(("budget",), "", None, (None, present * 9 // 8, present * 3 // 2))
        draft = Draft(machine, scales, choices, given, room if asked is None else asked, rewrites, sum_tiles)
        regions = Walk(source, draft, diagnostic).regions()
        return draft, _with_inputs(Mid(machine.tiles, draft.values, {}, {}, regions), draft, source)

    draft, mid = walked({})
    if rewrites and (shares := grouping.shares(mid, choices)):
        draft, mid = walked(shares)
    mid = homes.balance(mid)
    mid = grouping.group(mid, choices)
    mid = ownership.assign(mid, choices, draft.home_of)
    mid = prefetch.prefetch(mid, choices) if rewrites else mid
    mid = yields.settle(mid)
    mid = donation.donate(mid, choices)
    mid, weights = homes.weight_sets(mid, draft.homes, draft.tables)
    verify(mid)
    homes.check_room(mid)
    return Planned(mid, weights, choices.normalised(), choices.made, max(draft.demands, default=0), rewrites)


def _with_inputs(mid: Mid, draft: Draft, source: graph.Graph) -> Mid:
    """An integer input that only the host reads takes no room on the device."""
    readers = mid.readers()
    unread = {name for name in draft.inputs if draft.is_integer(name) and not readers[name]}
    shapes = {name: each.shape for name, each in draft.inputs.items() if name not in unread}
    shapes |= {each.name: (len(each.indices), each.columns) for each in draft.lookups}
    values = {name: value for name, value in mid.values.items() if name not in unread}
    host = Host(inputs.described(source), tuple(draft.lookups), source.host)
    return evolve(mid, values=values, inputs=shapes, host=host)


def _for_diagnosis(recipe: Recipe) -> Recipe:
    for path, _ in recipe.entries:
        if path[0] == "cast_storage" and path[1] != "default":
            raise RecipeError(
                path, "cannot be honoured in a diagnostic build, where casts keep their inputs."
            )
    return Recipe(tuple(entry for entry in recipe.entries if entry[0][0] not in _NOT_IN_DIAGNOSIS))
