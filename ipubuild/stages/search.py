"""The stage that opens each round of a search."""

from typing import Any

from ipubuild.compiler.geometry_cache import GeometryCache
from ipubuild.compiler.graph.ir import Graph
from ipubuild.compiler.plan.recipe import Machine, parse
from ipubuild.compiler.search import shortlist
from ipubuild.compiler.search.mappings import Transposition
from ipubuild.engine.declare.results import Memo, note, progress


def propose(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    transposition: Transposition,
    fp8_attention: bool,
    fits: bool,
    memo: Memo,
) -> shortlist.Round:
    geometry = GeometryCache.restored(memo.data)
    problem = shortlist.Problem(graph, machine, scales, geometry)
    found = shortlist.propose(problem, parse(recipe), transposition, fp8_attention, fits, progress)
    if geometry.misses:
        memo.data = geometry.saved()
    note(f"{len(found.candidates)} promising; {geometry}")
    return found
