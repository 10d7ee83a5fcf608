"""Calls a graph builder, and checks that the checkpoint has the graph's tensors, and the tiles room."""

import inspect
from collections.abc import Callable
from typing import Any

from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.core.tables import KINDS, Table
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.verify import verify

Shapes = dict[str, tuple[int, ...]]


def build(
    function: Callable[..., object],
    config: dict[str, Any],
    shapes: Shapes | None,
    rule: str,
    settings: Settings | None = None,
) -> ir.Graph:
    _check_arguments(function, Table(config, rule, "config."))
    with prefixed(rule):
        graph = function(**config)
    if not isinstance(graph, ir.Graph):
        raise BuildError(f"{rule}: the graph function returned {graph!r:.60}; return builder.finish(...)")
    verify(graph)
    _check_tensors(graph, shapes, rule)
    require_room(graph, settings)
    return graph


def _check_arguments(function: Callable[..., object], config: Table) -> None:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        config.only(*(each.name for each in named))
    for each in named:
        if each.default is each.empty and each.name not in config.entries:
            raise config.fault(each.name, "is missing; the graph function needs it")
        if each.annotation in KINDS:
            config.get(each.name, each.annotation, None)


def _check_tensors(graph: ir.Graph, saved: Shapes | None, rule: str) -> None:
    """Seeded tensors (`saved` is None) take the shape that they are first named with."""
    named = graph.tensors()
    shapes = {tensor.name: tensor.shape for tensor in reversed(named)} if saved is None else saved
    for tensor in named:
        if tensor.name not in shapes:
            spare = shapes.keys() - {tensor.name for tensor in named}
            hint = f" {suggestion(tensor.name, spare)}" if spare else ""
            raise BuildError(
                f"{rule}: the checkpoint has no tensor {tensor.name}; "
                f"use the config that it was saved with.{hint}"
            )
        if shapes[tensor.name] != tensor.shape:
            raise BuildError(
                f"{rule}: the tensor {tensor.name} is {list(shapes[tensor.name])}, and the config makes it "
                f"{list(tensor.shape)}; use the config that it was saved with"
            )
