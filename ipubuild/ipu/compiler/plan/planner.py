"""The planner: a list of passes, from a graph to a mid program."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.graph.verify import verify as verify_graph
from ipubuild.ipu.compiler.mid import verify as verify_mid
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.plan import budget, unused
from ipubuild.ipu.compiler.plan.choices import Choices, Decision, RecipeError, normal_form
from ipubuild.ipu.compiler.plan.lower.walk import Lowered, lower
from ipubuild.ipu.compiler.plan.recipe import Machine, Path, Recipe
from ipubuild.ipu.compiler.plan.refine import (
    balance,
    donation,
    grouping,
    hoisting,
    ownership,
    prefetch,
    residency,
    state,
    yields,
)
from ipubuild.ipu.compiler.plan.rewrite import bias_gelu, folding, projections
from ipubuild.ipu.compiler.plan.setting import Setting
from ipubuild.ipu.compiler.remembering import remembered
from ipubuild.ipu.compiler.weights import WeightSet

_NOT_IN_DIAGNOSIS = ("parallel_reductions", "reduction_groups", "disjoint_copy_sources", "cast_storage")

_verify_graph = remembered(verify_graph)

Program = Graph | Lowered | Mid
Pass = Callable[[Any, Choices], Program]


def passes(setting: Setting) -> dict[str, Pass]:
    """In order. Each is given only the result of the one before, and a Choices of its own."""
    joining: dict[str, Pass] = {
        "bias_gelu": bias_gelu.join,
        "split": partial(projections.split, setting=setting),
    }
    return {
        "fold": folding.fold,
        **({} if setting.diagnostic else joining),
        "lower": partial(lower, setting=setting),
        "group": grouping.group,
        "owners": ownership.assign,
        "hoist": partial(hoisting.hoist, setting=setting),
        "resident": partial(residency.keep, setting=setting),
        "balance": balance.balance,
        "prefetch": prefetch.prefetch,
        "yields": yields.settle,
        "state": state.save,
        "donate": donation.donate,
    }


@frozen
class Planned:
    """`recipe` is the one that was given, in its normal form. `decisions` is all that a recipe can name.

    `idle` has the entries for which this plan has no use, and `demand` is the most that an operator takes of
    a tile.
    """

    mid: Mid
    weights: dict[str, WeightSet]
    recipe: Recipe
    decisions: dict[Path, Decision]
    idle: list[Path]
    demand: int


@frozen
class Progress:
    """What one pass made and decided."""

    name: str
    program: Program
    decisions: dict[Path, Decision]


def plan(
    source: Graph,
    machine: Machine,
    scales: Mapping[str, int],
    recipe: Recipe,
    *,
    diagnostic: bool = False,
    drop_stale: bool = False,
) -> Planned:
    """`drop_stale` is for a search, whose edits can leave entries that name nothing."""
    recipe = _for_diagnosis(recipe) if diagnostic else recipe
    done = _fitted(source, recipe, lambda each: list(run(source, machine, scales, each, diagnostic)))
    decisions = {path: made for each in done for path, made in each.decisions.items()}
    (lowered,), mid = (each.program for each in done if isinstance(each.program, Lowered)), done[-1].program
    assert isinstance(mid, Mid)
    idle = [] if drop_stale or diagnostic else unused.idle(recipe, decisions, source)
    return Planned(mid, lowered.weights, normal_form(decisions), decisions, idle, lowered.demand)


def run(
    source: Graph, machine: Machine, scales: Mapping[str, int], recipe: Recipe, diagnostic: bool = False
) -> Iterator[Progress]:
    """Runs the passes, and verifies what each makes. The first result is the graph as it was given."""
    choices = Choices(recipe, machine.tiles)
    setting = Setting(machine, scales, *budget.choose(source, machine, choices), diagnostic)
    yield Progress("given", source, choices.made)
    program: Graph | Mid = source
    for name, change in passes(setting).items():
        choices = Choices(recipe, machine.tiles)
        made = change(program, choices)
        before, program = program, made.mid if isinstance(made, Lowered) else made
        if program != before:
            _verify(program, before)
        yield Progress(name, made, choices.made)
    assert isinstance(program, Mid)
    verify_mid.verify_complete(program)
    balance.check_room(program)


def _verify(program: Graph | Mid, verified: Graph | Mid) -> None:
    if isinstance(program, Mid):
        verify_mid.verify(program, verified if isinstance(verified, Mid) else None)
    else:
        _verify_graph(program)


def _fitted(source: Graph, recipe: Recipe, attempt: Callable[[Recipe], list[Progress]]) -> list[Progress]:
    """If it cannot fit, it keeps large results out of the weights, or else lets products' rows take turns."""
    try:
        return attempt(recipe)
    except NoRoom:
        leaner: list[Mapping[Path, Any]] = [folding.undoing_growth(source), {("budget",): TENSOR_BYTES // 2}]
        for entries in filter(None, leaner):
            with suppress(BuildError):
                return attempt(Recipe().edited({**entries, **dict(recipe.entries)}))
        raise


def _for_diagnosis(recipe: Recipe) -> Recipe:
    for path, _ in recipe.entries:
        if path[0] == "cast_storage" and path[1] != "default":
            raise RecipeError(
                path, "cannot be honoured in a diagnostic build, where casts keep their inputs."
            )
    return Recipe(tuple(entry for entry in recipe.entries if entry[0][0] not in _NOT_IN_DIAGNOSIS))
