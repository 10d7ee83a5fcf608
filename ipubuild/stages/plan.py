"""Plans a graph, and lists the tensors of each weight set so that its stage depends on no others."""

from typing import Any

from attrs import frozen

from ipubuild.compiler.graph.ir import Graph
from ipubuild.compiler.mid.ir import Mid
from ipubuild.compiler.plan import planner
from ipubuild.compiler.plan.choices import RecipeError
from ipubuild.compiler.plan.recipe import Machine, parse
from ipubuild.compiler.weights import WeightSet
from ipubuild.errors import prefixed


@frozen
class Planning:
    """The stage's inputs."""

    graph: Graph
    machine: Machine
    scales: dict[str, int]
    recipe: dict[str, Any]
    recipe_file: str

    def planned(self, **options: bool) -> planner.Planned:
        with prefixed(self.recipe_file):
            decisions = parse(self.recipe)
        with prefixed(self.recipe_file, RecipeError):
            return planner.plan(self.graph, self.machine, self.scales, decisions, **options)


@frozen
class Plan:
    mid: Mid
    weights: dict[str, WeightSet]
    tensor_names: dict[str, tuple[str, ...]]
    inputs: dict[str, tuple[int, ...]]


def plan(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    recipe_file: str,
    diagnostic: bool = False,
) -> Plan:
    planned = Planning(graph, machine, scales, recipe, recipe_file).planned(diagnostic=diagnostic)
    names = {
        key: tuple(sorted({tensor.name for tensor in each.tensors()}))
        for key, each in planned.weights.items()
    }
    return Plan(planned.mid, planned.weights, names, planned.mid.inputs)
