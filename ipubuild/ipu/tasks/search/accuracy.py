"""`min_cosine=X`: validates a search's recipes, and mends a start that is not accurate enough."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve, frozen

from ipubuild.core.declare.results import Verdict
from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.search.checkpoint import Checkpoint, Improvement
from ipubuild.ipu.compiler.search.failures import Failure
from ipubuild.ipu.compiler.search.widening import Widening
from ipubuild.ipu.tasks.search.trials import Trial

Validation = Callable[[str, Mapping[str, Any]], Stage]  # The `validate` stage for a trial's name and recipe.


def min_cosine(variables: Mapping[str, str]) -> float | None:
    if (text := variables.get("min_cosine")) is None:
        return None
    try:
        cosine = float(text)
    except ValueError:
        cosine = math.nan
    if not 0 < cosine <= 1:
        raise BuildError(f"min_cosine={text} must be a number above 0 and at most 1, such as 0.995.")
    return cosine


@frozen
class Miss:
    """`limits` are the rule's, if it broke those."""

    cosine: float
    limits: dict[str, float | None] | None

    def blaming(self, entries: tuple[str, ...], attempt: int) -> Failure:
        return Failure(attempt, entries, cosine=self.cosine, limits=self.limits)


@frozen
class Judge:
    """`limits` are the rule's. A recipe must keep to them too, so that `validate:T` passes it."""

    context: Context
    validation: Validation
    limits: dict[str, float | None]
    min_cosine: float

    def miss(self, trial: Trial) -> Miss | None:
        """None if it is accurate enough."""
        verdict = self.context.engine.load(self.validation(trial.name, trial.recipe), Verdict)
        cosine = verdict.details.get("lowest_cosine", -1.0)  # A run that overflows has none.
        if not verdict.passed:
            self.context.say(f"  It fails the rule's own limits: {verdict.summary}")
            return Miss(cosine, self.limits)
        reached = cosine >= self.min_cosine
        outcome = "reaches" if reached else "misses"
        self.context.say(f"  Its lowest cosine, {_shown(cosine)}, {outcome} min_cosine={self.min_cosine}.")
        return None if reached else Miss(cosine, None)

    def excuses(self, failure: Failure) -> bool:
        """Whether it only missed limits that have since been changed."""
        reached = failure.cosine is not None and failure.cosine >= self.min_cosine
        return reached and failure.limits != self.limits


def accurate(
    judge: Judge, baseline: Trial, state: Checkpoint, cycles: int, fresh: Checkpoint
) -> tuple[Checkpoint, int]:
    """The state with an incumbent that is accurate enough, and its cycles. This costs no attempt.

    `fresh` has the recipe that a new search would start from.
    """
    context, name = judge.context, judge.context.target.name
    state = evolve(state, failures=tuple(each for each in state.failures if not judge.excuses(each)))
    incumbent = evolve(baseline, name=f"{name}/incumbent", recipe=state.recipe)
    if not (first := judge.miss(incumbent)):
        return state, cycles
    remedies = [Widening(fresh.recipe, "the starting recipe", ())] if fresh.recipe != state.recipe else []
    remedies += context.engine.load(incumbent.widenings(), list[Widening])
    best, missed = first.cosine, list[set[str]]()
    for number, remedy in enumerate(remedies, 1):
        if remedy.undoing and any(more.issuperset(remedy.undoing) for more in missed):
            continue  # It missed even with more products in FP16.
        trial = evolve(baseline, name=f"{name}/remedy{number}", recipe=remedy.recipe)
        if (found := trial.cycles(context.engine)) is None:
            continue
        context.say(f"For accuracy: {found:,} ({found - cycles:+,})  {remedy.change}")
        if miss := judge.miss(trial):
            best = max(best, miss.cosine)
            missed.append(set(remedy.undoing))
            continue
        # The recipes that were visited are no longer known to be slower than the incumbent.
        history = (*state.history, Improvement(state.attempts, found, remedy.change))
        state = evolve(state, recipe=remedy.recipe, history=history, visited=(), origin=fresh.origin)
        return state.failed(first.blaming(remedy.undoing, state.attempts)) if remedy.undoing else state, found
    raise BuildError(
        f"No recipe reaches min_cosine={judge.min_cosine} within the rule's limits, even with FP16 wherever "
        f"it fits. The best had a lowest cosine of {_shown(best)}. "
        "The saved recipe and the checkpoint are as they were."
    )


def _shown(cosine: float) -> str:
    """Rounded down, so that a miss does not look like the goal."""
    return f"{cosine - cosine % 1e-6:.6f}"
