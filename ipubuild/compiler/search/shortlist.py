"""Plans and estimates every proposal, and ranks those that promise fewer cycles than the incumbent."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from attrs import evolve, frozen
from blake3 import blake3

from ipubuild.compiler.capacity import USUAL_ROOM
from ipubuild.compiler.geometry_cache import GeometryCache
from ipubuild.compiler.graph.ir import Graph
from ipubuild.compiler.low.memory import memory
from ipubuild.compiler.plan.planner import Planned, plan
from ipubuild.compiler.plan.recipe import Machine, Recipe, plain
from ipubuild.compiler.search import proposals
from ipubuild.compiler.search.estimate import estimate
from ipubuild.compiler.search.mappings import Transposition, relabelled
from ipubuild.errors import BuildError

Document = dict[str, Any]


@frozen
class Candidate:
    """`recipes` all build one program. The first is in normal form, and is the one to compile."""

    recipes: tuple[Document, ...]
    estimate: int
    change: str


@frozen
class Round:
    """It depends on the incumbent alone, and not on what has been visited."""

    recipe: Document
    candidates: tuple[Candidate, ...]
    alternatives: Document
    inputs: dict[str, str]


@frozen
class Problem:
    graph: Graph
    machine: Machine
    scales: Mapping[str, int]
    geometry: GeometryCache
    room: int | None = None

    def cost(self, planned: Planned) -> int:
        """Cycles. With a `room` to keep to, any byte beyond it at any step counts for more."""
        excess = 0 if self.room is None else int(np.maximum(0, memory(planned.mid) - self.room).sum())
        return (excess << 32) + estimate(planned.mid, self.geometry)

    def tried(self, recipe: Recipe) -> tuple[Planned, int] | None:
        try:
            planned = plan(self.graph, self.machine, self.scales, recipe, drop_stale=True)
        except BuildError:
            return None
        return planned, self.cost(planned)


def propose(
    problem: Problem,
    recipe: Recipe,
    transposition: Transposition,
    fp8_attention: bool,
    fits: bool = True,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Round:
    incumbent = plan(problem.graph, problem.machine, problem.scales, recipe)
    if not fits:
        problem = evolve(problem, room=min(USUAL_ROOM, int(memory(incumbent.mid).max()) * 15 // 16))
    recipe, to_beat = incumbent.recipe, problem.cost(incumbent)
    programs: dict[str, Candidate] = {}
    gains: list[tuple[int, proposals.Edit]] = []

    def keep(raw: Recipe, planned: Planned, cycles: int, change: str) -> None:
        program = blake3(repr(planned.mid).encode()).hexdigest()
        known = programs.get(program, Candidate((), cycles, change))
        spellings = [each.as_json() for each in dict.fromkeys([planned.recipe, raw])]
        programs[program] = evolve(known, recipes=(*known.recipes, *spellings))

    def consider(edit: proposals.Edit) -> Planned | None:
        tried = problem.tried(raw := recipe.edited(edit))
        if tried is None or tried[1] >= to_beat:
            return None
        keep(raw, *tried, proposals.described(edit))
        gains.append((tried[1], edit))
        return tried[0]

    edits = [edit for edit in proposals.edits(incumbent, fp8_attention, fits) if edit]
    for done, edit in enumerate(edits):
        if (planned := consider(edit)) and (flip := proposals.twin(edit, planned, problem.graph)):
            consider(edit | flip)
        progress(done + 1, len(edits))
    consider(_joined(problem, recipe, gains))
    if transposition.saving:
        raw = relabelled(recipe, problem.graph, transposition.mapping(problem.machine.tiles).tolist())
        if tried := problem.tried(raw):
            change = f"transpose blocks of {transposition.block} tiles, {transposition.width} wide"
            keep(raw, tried[0], to_beat - transposition.saving, change)
    ranked = sorted(programs.values(), key=lambda candidate: candidate.estimate)
    return Round(recipe.as_json(), tuple(ranked), _alternatives(incumbent), _inputs(incumbent))


def _joined(problem: Problem, recipe: Recipe, gains: list[tuple[int, proposals.Edit]]) -> proposals.Edit:
    """The edits that gain together, the best first. Most are independent, so one attempt can take many."""
    best: int | None = None
    joined: proposals.Edit = {}
    for _, edit in sorted(gains, key=lambda gain: gain[0]):
        tried = None if edit.keys() & joined.keys() else problem.tried(recipe.edited(joined | edit))
        if tried and (best is None or tried[1] < best):
            best, joined = tried[1], joined | edit
    return joined


def _alternatives(planned: Planned) -> Document:
    alternatives: Document = {}
    for path, made in sorted(planned.decisions.items()):
        if path[0] == "plans" and made.others:
            alternatives.setdefault(path[1], {})[path[2]] = plain(made.others)
    return alternatives


def _inputs(planned: Planned) -> dict[str, str]:
    values = planned.mid.values
    return {name: f"{values[name].precision} {values[name].layout}" for name in sorted(planned.mid.inputs)}
