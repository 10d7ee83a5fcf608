"""Planning, from top to bottom."""

import math
from collections.abc import Mapping

from attrs import frozen

from ipubuild.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.compiler.graph import ir as graph
from ipubuild.compiler.mid.ir import Mid
from ipubuild.compiler.mid.verify import verify
from ipubuild.compiler.plan import donation, grouping, homes, ownership, yields
from ipubuild.compiler.plan.choices import Choices, Decision, RecipeError
from ipubuild.compiler.plan.draft import Draft
from ipubuild.compiler.plan.operators import Walk
from ipubuild.compiler.plan.recipe import Machine, Path, Recipe
from ipubuild.compiler.weights import WeightSet
from ipubuild.target.chip import ELEMENT, ceil_div

_SUPPORT = 5 * ELEMENT  # A guess at the code and tables, before there are any.
_NOT_IN_DIAGNOSIS = ("parallel_reductions", "reduction_groups", "disjoint_copy_sources", "cast_storage")


@frozen
class Planned:
    """`recipe` is the one that was given, in its normal form. `decisions` is all that a recipe can name."""

    mid: Mid
    weights: dict[str, WeightSet]
    recipe: Recipe
    decisions: dict[Path, Decision]


def plan(
    source: graph.Graph,
    machine: Machine,
    scales: Mapping[str, int],
    recipe: Recipe,
    *,
    diagnostic: bool = False,
    drop_stale: bool = False,
) -> Planned:
    """`drop_stale` is for a search, whose edits can leave entries that name nothing."""
    choices = Choices(_for_diagnosis(recipe) if diagnostic else recipe, machine.tiles)
    parameters = {node.name: node for node in source.operations() if isinstance(node, graph.Parameter)}
    draft = Draft(machine, scales, choices, parameters, _budget(source, machine))
    steps = Walk(source, draft, diagnostic).steps()
    inputs = {node.name: node.shape for node in source.nodes if isinstance(node, graph.Input)}
    mid = Mid(machine.tiles, draft.values, inputs, {}, steps)
    mid = homes.balance(mid)
    mid = grouping.group(mid, choices)
    mid = ownership.assign(mid, choices)
    mid = yields.settle(mid)
    mid = donation.donate(mid, choices)
    if not (drop_stale or diagnostic):
        choices.refuse_unused()
    mid, weights = homes.weight_sets(source, mid, draft.homes)
    verify(mid)
    homes.check_room(mid)
    return Planned(mid, weights, choices.normalised(), choices.made)


def _budget(source: graph.Graph, machine: Machine) -> int:
    """What one operator may use of a tile, beside the weights and values that wait for later ones."""
    products = [node for node in source.operations() if isinstance(node, graph.Gemm) and not node.fp16]
    narrow = {node.operands[1] for node in products} if machine.precision == "fp8" else set()
    weights = largest = 0
    for node in source.operations():
        share = ceil_div(math.prod(node.shape) * (1 if node.name in narrow else 2), machine.tiles)
        if share > TENSOR_BYTES:
            raise NoRoom(node.name, 0, share, TENSOR_BYTES, "That is its value alone, shared evenly.", {})
        if isinstance(node, graph.Parameter):
            weights += share * len(node.sources)
        else:
            largest = max(largest, share)
    return (TENSOR_BYTES - _SUPPORT - weights * 9 // 8 - largest) * 3 // 4


def _for_diagnosis(recipe: Recipe) -> Recipe:
    for path, _ in recipe.entries:
        if path[0] == "cast_storage" and path[1] != "default":
            raise RecipeError(
                path, "cannot be honoured in a diagnostic build, where casts keep their inputs."
            )
    return Recipe(tuple(entry for entry in recipe.entries if entry[0][0] not in _NOT_IN_DIAGNOSIS))
