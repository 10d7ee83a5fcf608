"""A greedy search with one compiled incumbent. Its result depends on nothing but its budget."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from attrs import asdict, evolve, frozen

from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.search.candidates import Candidate
from ipubuild.ipu.compiler.search.checkpoint import Checkpoint
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.shares import Share
from ipubuild.ipu.compiler.search.shortlist import Experience, Round
from ipubuild.ipu.tasks.search.accuracy import Judge
from ipubuild.ipu.tasks.search.trials import Trial


class Evaluator(Protocol):
    def width(self) -> int: ...
    def cycles(self, trials: Sequence[Trial]) -> list[int | None]: ...


@frozen
class Search:
    context: Context
    evaluator: Evaluator
    baseline: Trial
    steps: int
    propose_mappings: bool
    precisions: Precisions
    judge: Judge | None = None
    shares: Sequence[Share] = ()

    def slimmed(self, state: Checkpoint) -> Iterator[Checkpoint]:
        """Until the incumbent fits, each round takes the fastest edits that save enough, or the leanest."""
        cycles = None
        while cycles is None and state.attempts < self.steps:
            if not (shortlist := state.shortlist(self._proposals(state, fits=False).candidates, self.steps)):
                return
            if (leanest := shortlist[0]).fits:
                state = state.attempted()
                (cycles,) = self.evaluator.cycles([self._trial(leanest, state.attempts)])
                self._say(state, leanest, cycles, None)
            else:
                self.context.say(f"Leaner, and still too large by its estimate: {leanest.change}")
            yield (state := state.moved(leanest) if cycles is None else state.won(leanest, cycles))

    def rounds(self, state: Checkpoint, cycles: int) -> Iterator[Checkpoint]:
        """The state after each. `cycles` are those of the incumbent."""
        while state.attempts < self.steps:
            found = self._proposals(state)
            if not state.shortlist(found.candidates, self.steps):
                self.context.say("No untried proposal promises fewer cycles.")
                return
            state = evolve(state, recipe=found.recipe, alternatives=found.alternatives, inputs=found.inputs)
            state, cycles = self._round(state, found, cycles)
            yield state

    def _proposals(self, state: Checkpoint, fits: bool = True) -> Round:
        step = f"round{len(state.history)}" if fits else f"slim{len(state.visited)}"
        incumbent = evolve(self.baseline, name=f"{self.context.target.name}/{step}", recipe=state.recipe)
        stage = incumbent.proposals(
            with_mapping=self.propose_mappings and fits,
            shares=self.shares,
            precisions=asdict(self.precisions),
            experience=asdict(state.experience() if fits else Experience()),
            fits=fits,
        )
        return self.context.engine.load(stage, Round)

    def _round(self, state: Checkpoint, found: Round, to_beat: int) -> tuple[Checkpoint, int]:
        """Attempts candidates until one wins. Those that were only compiled beside them do not count."""
        compiled: dict[int, int | None] = {}
        rank = found.candidates.index
        while shortlist := state.shortlist(found.candidates, self.steps):
            state, candidate = state.attempted(), shortlist[0]
            if rank(candidate) not in compiled:
                batch = shortlist[: self.evaluator.width()]
                trials = [self._trial(each, number) for number, each in enumerate(batch, state.attempts)]
                compiled |= zip(map(rank, batch), self.evaluator.cycles(trials), strict=True)
            cycles = compiled[rank(candidate)]
            self._say(state, candidate, cycles, to_beat)
            if cycles is None or cycles >= to_beat:
                state = state.lost(candidate, cycles)
            elif miss := self.judge and self.judge.miss(self._trial(candidate, state.attempts)):
                suspects = [candidate.precisions] if candidate.precisions else candidate.edits
                state = state.failed(*(miss.blaming(entries, state.attempts) for entries in suspects))
            else:
                return evolve(state.won(candidate, cycles), hopeless=found.hopeless), cycles
        return state, to_beat

    def _trial(self, candidate: Candidate, attempt: int) -> Trial:
        name = f"{self.context.target.name}/try{attempt}"
        return evolve(self.baseline, name=name, recipe=candidate.recipes[0])

    def _say(self, state: Checkpoint, candidate: Candidate, cycles: int | None, to_beat: int | None) -> None:
        outcome = "does not fit" if cycles is None else f"{cycles:,}"
        outcome += f" ({cycles - to_beat:+,})" if cycles and to_beat else ""
        self.context.say(f"Attempt {state.attempts} of {self.steps}: {outcome}  {candidate.change}")
