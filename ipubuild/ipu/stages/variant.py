"""The recipe that `state=FILE` and `mapping=FILE` stand for."""

from typing import Any

from attrs import frozen

from ipubuild.core.errors import prefixed
from ipubuild.core.tables import parse_json
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import checkpoint, mappings


@frozen
class Given:
    """A JSON file, and what the user called it."""

    name: str
    content: bytes


def recipe(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    recipe_file: str,
    smaller: str = "",
    state: Given | None = None,
    mapping: Given | None = None,
) -> dict[str, Any]:
    """A checkpoint's recipe has its search's mapping in it already."""
    if state:
        return read_state(state, graph, machine, scales, mapping).recipe
    tiles = read_mapping(mapping, machine)
    with prefixed(recipe_file):
        return recipe if tiles is None else mappings.relabelled(parse(recipe), graph, tiles).as_json()


def read_state(
    state: Given, graph: Graph, machine: Machine, scales: dict[str, int], mapping: Given | None
) -> checkpoint.Checkpoint:
    tiles = read_mapping(mapping, machine)
    document = parse_json(state.content, state.name)
    with prefixed(state.name):
        return checkpoint.read(document, graph, machine, scales, tiles)


def read_mapping(mapping: Given | None, machine: Machine) -> list[int] | None:
    if mapping is None:
        return None
    document = parse_json(mapping.content, mapping.name)
    with prefixed(mapping.name):
        return mappings.checked(document, machine.tiles)
