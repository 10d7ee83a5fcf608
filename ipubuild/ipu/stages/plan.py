"""Plans a graph, and lists the tensors of each weight set so that its stage depends on no others."""

from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import note
from ipubuild.core.errors import prefixed
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.operations import described
from ipubuild.ipu.compiler.plan import planner
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.recipe import Machine, parse, shown
from ipubuild.ipu.compiler.search.advice import advice
from ipubuild.ipu.compiler.weights import WeightSet
from ipubuild.ipu.package.operations import Operation


@frozen
class Planning:
    """The stage's inputs. `recipe_file` and `smaller` are only for errors."""

    graph: Graph
    machine: Machine
    scales: dict[str, int]
    recipe: dict[str, Any]
    recipe_file: str
    smaller: str = ""
    diagnostic: bool = False

    def planned(self, drop_stale: bool = False) -> planner.Planned:
        with prefixed(self.recipe_file):
            decisions = parse(self.recipe)
        require_room(self.graph, self._settings())
        options = {"diagnostic": self.diagnostic, "drop_stale": drop_stale}
        try:
            with prefixed(self.recipe_file, RecipeError):
                return planner.plan(self.graph, self.machine, self.scales, decisions, **options)
        except NoRoom as error:
            raise self.refusal(error.shortage) from None

    def refusal(self, shortage: Shortage) -> NoRoom:
        chosen_in = self.recipe_file if parse(self.recipe).entries else None
        return NoRoom(shortage, advice(shortage, self.graph, self._settings(), chosen_in))

    def _settings(self) -> Settings:
        return Settings(self.machine.precision, self.machine.tiles, self.smaller)


@frozen
class Contents:
    """What one set of weights is made from, and whether any of it must be computed."""

    tensors: tuple[str, ...]
    means: tuple[str, ...]
    folded: bool


@frozen
class Plan:
    mid: Mid
    weights: dict[str, WeightSet]
    contents: dict[str, Contents]
    inputs: dict[str, tuple[int, ...]]
    operations: tuple[Operation, ...]


def plan(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    recipe_file: str,
    smaller: str = "",
    diagnostic: bool = False,
) -> Plan:
    planned = Planning(graph, machine, scales, recipe, recipe_file, smaller, diagnostic).planned()
    if planned.idle:
        note(f"this plan has no use for {', '.join(map(shown, planned.idle))}")
    contents = {
        key: Contents(
            tuple(sorted({tensor.name for tensor in each.tensors() if not tensor.is_mean})),
            tuple(sorted({tensor.name for tensor in each.tensors() if tensor.is_mean})),
            not all(home.is_plain for home in each.homes),
        )
        for key, each in planned.weights.items()
    }
    shapes = {each.name: each.shape for each in planned.mid.host.inputs}
    return Plan(planned.mid, planned.weights, contents, shapes, described(graph, planned.mid))
