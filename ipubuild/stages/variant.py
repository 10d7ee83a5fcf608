"""The recipe that `state=FILE` and `mapping=FILE` stand for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import frozen

from ipubuild.compiler.graph.ir import Graph
from ipubuild.compiler.plan.recipe import Machine, parse
from ipubuild.compiler.search import checkpoint, mappings
from ipubuild.errors import BuildError, prefixed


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
    state: Given | None = None,
    mapping: Given | None = None,
) -> dict[str, Any]:
    """A checkpoint's recipe has its search's mapping in it already."""
    if state:
        return read_state(state, graph, machine, scales, mapping).recipe
    tiles = read_mapping(mapping, machine)
    with naming(recipe_file):
        return recipe if tiles is None else mappings.relabelled(parse(recipe), graph, tiles).as_json()


def read_state(
    state: Given, graph: Graph, machine: Machine, scales: dict[str, int], mapping: Given | None
) -> checkpoint.Checkpoint:
    tiles = read_mapping(mapping, machine)
    with naming(state.name):
        return checkpoint.read(json.loads(state.content), graph, machine, scales, tiles)


def read_mapping(mapping: Given | None, machine: Machine) -> list[int] | None:
    if mapping is None:
        return None
    with naming(mapping.name):
        return mappings.checked(json.loads(mapping.content), machine.tiles)


@contextmanager
def naming(file: str) -> Iterator[None]:
    try:
        with prefixed(file):
            yield
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BuildError(f"{file} is not valid JSON: {error}") from None
