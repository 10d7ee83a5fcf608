"""A greedy search with one compiled incumbent. Its result depends on nothing but its budget."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from attrs import evolve, frozen

from ipubuild import pipeline
from ipubuild.compiler.search.checkpoint import Checkpoint
from ipubuild.compiler.search.shortlist import Candidate, Round
from ipubuild.workflows.context import Context
from ipubuild.workflows.search.trials import Trial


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
    fp8_attention: bool

    def slimmed(self, state: Checkpoint) -> Iterator[Checkpoint]:
        """Until the incumbent fits, each round takes the fastest edits that save enough, or the leanest."""
        while state.attempts < self.steps:
            found = self._proposals(state, fits=False)
            if not (leanest := state.shortlist(found.candidates, self.steps)[:1]):
                return
            _, cycles = self._first_better(leanest, state.attempts, None)
            yield (state := evolve(state.after(leanest, cycles), recipe=leanest[0].recipes[0]))
            if cycles is not None:
                return

    def rounds(self, state: Checkpoint, cycles: int) -> Iterator[Checkpoint]:
        """The state after each. `cycles` are those of the incumbent."""
        while state.attempts < self.steps:
            found = self._proposals(state)
            if not (shortlist := state.shortlist(found.candidates, self.steps)):
                self.context.say("No untried proposal promises fewer cycles.")
                return
            state = evolve(state, recipe=found.recipe, alternatives=found.alternatives, inputs=found.inputs)
            attempted, winning = self._first_better(shortlist, state.attempts, cycles)
            state, cycles = state.after(attempted, winning), winning or cycles
            yield state

    def _proposals(self, state: Checkpoint, fits: bool = True) -> Round:
        name = self.context.target.name + (
            f"/round{len(state.history)}" if fits else f"/slim{state.attempts}"
        )
        stages = evolve(self.baseline, name=name, recipe=state.recipe).stages()
        placed = {"mid": stages["plan"]["mid"], "low": stages["expand"]["low"], "placement": stages["place"]}
        stage = partial(pipeline.stage, name, pool="candidate")
        remap = stage("remap", "compiler.search.mappings:best_transposition", placed)
        args = {
            **self.baseline.problem,
            "recipe": state.recipe,
            "transposition": remap if self.propose_mappings and fits else {},
            "fits": fits,
            "fp8_attention": self.fp8_attention,
            "memo": stages["expand"].args["memo"],
        }
        return self.context.engine.load(stage("propose", "stages.search:propose", args), Round)

    def _first_better(
        self, shortlist: list[Candidate], attempts: int, to_beat: int | None
    ) -> tuple[list[Candidate], int | None]:
        """The shortlist up to its winner, and that one's cycles. What was compiled past it does not count."""
        done = 0
        while batch := shortlist[done : done + self.evaluator.width()]:
            trials = [
                evolve(self.baseline, name=f"{self.context.target.name}/try{number}", recipe=each.recipes[0])
                for number, each in enumerate(batch, attempts + done + 1)
            ]
            for candidate, cycles in zip(batch, self.evaluator.cycles(trials), strict=True):
                done += 1
                outcome = (
                    "does not fit"
                    if cycles is None
                    else f"{cycles:,}" + (f" ({cycles - to_beat:+,})" if to_beat else "")
                )
                self.context.say(f"Attempt {attempts + done} of {self.steps}: {outcome}  {candidate.change}")
                if cycles is not None and (to_beat is None or cycles < to_beat):
                    return shortlist[:done], cycles
        return shortlist, None
