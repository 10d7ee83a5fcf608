"""The stages that find a search's candidates."""

from itertools import chain
from typing import Any

from attrs import evolve

from ipubuild.core.declare.results import Memo, note, progress
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import shortlist
from ipubuild.ipu.compiler.search.mappings import Transposition
from ipubuild.ipu.compiler.search.problem import Problem
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.shares import Share
from ipubuild.ipu.compiler.search.widening import Widening, widenings
from ipubuild.ipu.stages.expand import kept_geometry


def sift(
    graph: Graph,
    machine: Machine,
    scales: dict[str, int],
    recipe: dict[str, Any],
    precisions: Precisions,
    experience: shortlist.Experience,
    fits: bool,
    share: Share,
    memo: Memo,
) -> list[str]:
    with kept_geometry(memo) as geometry:
        problem = Problem(graph, machine, scales, geometry)
        return shortlist.sift(problem, parse(recipe), precisions, experience, fits, share, progress)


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
    sifted: list[list[str]],
    memo: Memo,
) -> shortlist.Round:
    """`sifted` has what `sift` found hopeless. It only saves time."""
    experience = evolve(experience, hopeless=(*experience.hopeless, *chain(*sifted)))
    with kept_geometry(memo) as geometry:
        problem, incumbent = Problem(graph, machine, scales, geometry, code_elements), parse(recipe)
        found = shortlist.propose(problem, incumbent, transposition, precisions, experience, fits, progress)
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
    with kept_geometry(memo) as geometry:
        return widenings(Problem(graph, machine, scales, geometry, code_elements), parse(recipe))
