"""A search's state, and the JSON that it is saved as. See docs/search.md."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from attrs import evolve, field, frozen

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.dump import dump
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import legacy
from ipubuild.ipu.compiler.search.candidates import Candidate, Document
from ipubuild.ipu.compiler.search.failures import Failure, implied, repeats
from ipubuild.ipu.compiler.search.shortlist import Experience

VERSION = 4


class OtherContext(BuildError):
    """The checkpoint is sound, but of another graph, machine or mapping."""


@frozen
class Improvement:
    attempts: int
    cycles: int
    change: str


@frozen
class Checkpoint:
    """`origin` is the saved recipe as the search first saw it."""

    context: str
    recipe: Document
    visited: tuple[Document, ...] = ()
    attempts: int = 0
    alternatives: Document = field(factory=dict)
    inputs: dict[str, str] = field(factory=dict)
    history: tuple[Improvement, ...] = ()
    origin: Document | None = None
    failures: tuple[Failure, ...] = ()
    hopeless: tuple[str, ...] = ()
    version: int = VERSION

    def experience(self) -> Experience:
        """Later failures are left out, so that a round is the same wherever it was cut short."""
        failed = tuple(each.entries for each in self.failures if each.attempt <= self._won_at())
        return Experience(failed, self.hopeless)

    def shortlist(self, candidates: Sequence[Candidate], steps: int) -> list[Candidate]:
        failed = [each.entries for each in self.failures]
        untried = [
            each
            for each in candidates
            if not any(recipe in self.visited for recipe in each.recipes)
            and not any(repeats(edit, failed) for edit in each.edits)
        ]
        return untried[: max(0, steps - self.attempts)]

    def attempted(self) -> "Checkpoint":
        return evolve(self, attempts=self.attempts + 1)

    def moved(self, candidate: Candidate) -> "Checkpoint":
        return evolve(self._visiting(candidate), recipe=candidate.recipes[0])

    def won(self, candidate: Candidate, cycles: int) -> "Checkpoint":
        step = Improvement(self.attempts, cycles, candidate.change)
        return evolve(self.moved(candidate), history=(*self.history, step))

    def lost(self, candidate: Candidate, cycles: int | None = None) -> "Checkpoint":
        """It was no faster. With no `cycles`, it did not fit."""
        this_round = [each for each in self.failures if each.attempt > self._won_at()]
        own = [Failure(self.attempts, edit, cycles) for edit in candidate.edits]
        others = dict.fromkeys(other for each in own for other in implied(each, this_round))
        return self._visiting(candidate).failed(*own, *others)

    def failed(self, *failures: Failure) -> "Checkpoint":
        return evolve(self, failures=(*self.failures, *failures))

    def _won_at(self) -> int:
        return self.history[-1].attempts if self.history else 0

    def _visiting(self, candidate: Candidate) -> "Checkpoint":
        visited = list(self.visited)
        for recipe in self.recipe, *candidate.recipes:
            visited += [] if recipe in visited else [recipe]
        return evolve(self, visited=tuple(visited))


def context_of(graph: Graph, machine: Machine, mapping: Sequence[int] | None) -> str:
    return f"precision {machine.precision}\ntiles {machine.tiles}\nmapping {mapping}\n{dump(graph)}"


def read(
    document: Any, graph: Graph, machine: Machine, scales: Mapping[str, int], mapping: Sequence[int] | None
) -> Checkpoint:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or not 1 <= version <= VERSION:
        raise BuildError(f"its version is {version!r}, and this ipubuild reads versions 1 to {VERSION}.")
    saved, context = str(document.get("context", "")), context_of(graph, machine, mapping)
    if saved != context.removesuffix(dump(graph)) + legacy.graph_text(graph):
        _same_context(saved, context)
    if version < VERSION:
        document = legacy.migrated(document, graph, machine, scales) | {"version": VERSION}
    state = codec.structure(document, Checkpoint, "checkpoint")
    if state.attempts < 0:
        raise BuildError(f"its attempts are {state.attempts}, and cannot be negative.")
    recipe, *visited = (parse(each).as_json() for each in (state.recipe, *state.visited))
    return evolve(state, context=context, recipe=recipe, visited=tuple(visited))


def _same_context(saved: str, current: str) -> None:
    lines: list[tuple[Any, Any]] = list(zip_longest(saved.splitlines(), current.splitlines(), fillvalue=""))
    for number, (old, new) in enumerate(lines, 1):
        if old != new:
            column = next(at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b)
            start = max(0, column - 60)
            raise OtherContext(
                f"it is the checkpoint of another graph or config. They first differ at line {number}, "
                f"column {column + 1}:\n  saved: {old[start : column + 40]}\n"
                f"  now:   {new[start : column + 40]}\n"
                "Delete it to start again, or name another file with state=FILE."
            )
