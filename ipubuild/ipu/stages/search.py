"""The stages that find a search's candidates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipubuild.core.declare.results import Memo, note, progress
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import shortlist
from ipubuild.ipu.compiler.search.mappings import Transposition
from ipubuild.ipu.compiler.search.problem import Problem
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.widening import Widening, widenings


def propose(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    code_elements: int,
    transposition: Transposition,
    precisions: Precisions,
    experience: shortlist.Experience,
    fits: bool,
    memo: Memo,
) -> shortlist.Round:
    with _geometry(memo) as geometry:
        problem = Problem(graph, machine, scales, geometry, code_elements)
        found = shortlist.propose(
            problem, parse(recipe), transposition, precisions, experience, fits, progress
        )
    note(f"{len(found.candidates)} promising; {geometry}")
    return found


def widen(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    code_elements: int,
    memo: Memo,
) -> list[Widening]:
    with _geometry(memo) as geometry:
        return widenings(Problem(graph, machine, scales, geometry, code_elements), parse(recipe))


@contextmanager
def _geometry(memo: Memo) -> Iterator[GeometryCache]:
    geometry = GeometryCache.restored(memo.data)
    yield geometry
    if geometry.misses:
        memo.data = geometry.saved()
