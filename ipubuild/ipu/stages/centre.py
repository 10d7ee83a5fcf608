"""Centres a graph on its saved means. Each is an output, so that their values never reach the plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import centring
from ipubuild.ipu.compiler.graph.biases import centrable
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models import means_file


@frozen
class Saved:
    """A means file, what to call it, and the digest that the scales have for it."""

    file: Path
    name: str
    digest: str


@frozen
class Centred:
    """`means` are by tensor."""

    graph: Graph
    means: dict[str, bytes]


def centre(graph: Graph, saved: Saved | None) -> Centred:
    if saved is None:
        return Centred(graph, {})
    means, values = means_file.read(saved.file, saved.name, saved.digest), centrable(graph)
    for name, vectors in means.items():
        if name not in values:
            fault = f"it has means for {name}, which this graph cannot centre"
        elif len(vectors) != values[name].count:
            fault = f"it has {len(vectors)} iterations of {name}, and this graph has {values[name].count}"
        elif widths := {*map(len, vectors)} - {values[name].width}:
            fault = f"it has {min(widths)} channels of {name}, and this graph has {values[name].width}"
        else:
            continue
        raise BuildError(f"{saved.name} was measured on another graph: {fault}. {means_file.ADVICE}")
    return on_means(graph, means)


def on_means(graph: Graph, means: Mapping[str, Sequence[bytes]]) -> Centred:
    """`means` has each value's vector for every iteration."""
    by_tensor = {
        centring.mean(name, iteration, len(vector)).name: vector
        for name, vectors in means.items()
        for iteration, vector in enumerate(vectors)
    }
    return Centred(centring.centred(graph, means), by_tensor)
