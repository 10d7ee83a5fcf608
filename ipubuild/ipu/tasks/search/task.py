"""`search:T`: starts or resumes a search, and saves what it finds."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from attrs import evolve

from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home
from ipubuild.core.store.blob import digest_of
from ipubuild.core.tasks.context import Context
from ipubuild.ipu import VARIANTS
from ipubuild.ipu.compiler.capacity import NoRoom
from ipubuild.ipu.compiler.plan.recipe import parse, plain
from ipubuild.ipu.compiler.search.candidates import Document
from ipubuild.ipu.compiler.search.checkpoint import Checkpoint, Improvement, context_of
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.shares import shares
from ipubuild.ipu.stages import variant
from ipubuild.ipu.stages.plan import Planning
from ipubuild.ipu.stages.variant import Given
from ipubuild.ipu.tasks.search import files
from ipubuild.ipu.tasks.search.accuracy import Judge, Validation, accurate, min_cosine
from ipubuild.ipu.tasks.search.rounds import Evaluator, Search
from ipubuild.ipu.tasks.search.trials import ThisMachine, Trial

STEPS = 8


def run(
    context: Context, planning: Mapping[str, Any], verdict: Validation, limits: dict[str, float | None]
) -> None:
    """`planning` has the inputs of the plan stage, before any `state=` or `mapping=`."""
    name, variables = context.target.name, context.variables
    steps, precisions, cosine = _steps(variables), _precisions(variables), min_cosine(variables)
    judge = None if cosine is None else Judge(context, verdict, limits, cosine)
    start = context.engine.load(planning, Planning)
    mapping = files.given(context.root, variables["mapping"]) if "mapping" in variables else None
    fresh = _fresh(start, mapping)
    if fresh.recipe != fresh.origin:
        context.say(f"{start.recipe_file} makes too large a shard, so the search starts without it.")
    is_variant = any(each in variables for each in VARIANTS)  # Each variant has a checkpoint of its own.
    suffix = f"-{digest_of(repr(fresh).encode())[:8]}" if is_variant else ""
    shown = variables.get("state", f"build/{name}.search{suffix}.json")
    file = context.root / expand_home(shown, f"state={shown}")
    state = _resumed(context, shown, start, mapping, fresh) if os.path.lexists(file) else fresh

    problem = {"graph": planning["graph"], "machine": plain(start.machine), "scales": start.scales}
    baseline = Trial(f"{name}/start", problem, state.recipe, shown, start.smaller)
    with _evaluator(context, baseline) as evaluator:
        divided = shares(start.graph, context.jobs)
        search = Search(context, evaluator, baseline, steps, mapping is None, precisions, judge, divided)
        if (cycles := baseline.cycles(context.engine)) is None:
            state = _fitting(search, state, file)
            cycles = evolve(baseline, name=f"{name}/fitted", recipe=state.recipe).cycles(context.engine)
        if cycles is None:
            raise BuildError(
                f"No plan fits after {state.attempts} attempts. build:{name} says what would help."
            )
        state = evolve(state, history=state.history or (Improvement(state.attempts, cycles, "start"),))
        if state.history[-1].cycles != cycles:  # Another compiler made those estimates.
            state = evolve(state, hopeless=())
        context.say(f"Attempt {state.attempts} of {steps}: {cycles:,} modelled cycles")
        if judge:
            state, cycles = accurate(judge, baseline, state, cycles, fresh)
        files.write(file, plain(state))
        known = len(state.history)
        for state in search.rounds(state, cycles):  # noqa: B020
            files.write(file, plain(state))

    best = state.history[-1].cycles if state.history[known:] else cycles
    # If the incumbent's cycles have changed, the history is an older compiler's, and cannot be compared.
    first = state.history[0].cycles if state.history[known - 1].cycles == cycles else cycles
    attempts = f"{state.attempts} attempt{'s' * (state.attempts != 1)}"
    context.say(f"{best:,} modelled cycles after {attempts}, from {first:,} ({best / first - 1:+.1%}).")
    if is_variant:
        with_mapping = f" mapping={mapping.name}" if mapping else ""
        context.say(f"rules/ is as it was. To build this variant: build:{name} state={shown}{with_mapping}")
    elif state.recipe != fresh.origin:
        _save(context, start.recipe_file, state.recipe)


def _steps(variables: Mapping[str, str]) -> int:
    steps = variables.get("steps", str(STEPS))
    if not steps.isdecimal() or len(steps) > 6:
        raise BuildError(f"steps={steps} must be a whole number of attempts below a million.")
    return int(steps)


def _precisions(variables: Mapping[str, str]) -> Precisions:
    validates = "min_cosine" in variables
    attention = variables.get("attention", "fp8" if validates else "fp16").lower()
    if attention not in ("fp8", "fp16"):
        raise BuildError(f"attention={attention} must be fp8 or fp16.")
    return Precisions(of_activations=attention == "fp8", of_weights=validates)


def _fitting(search: Search, state: Checkpoint, file: Path) -> Checkpoint:
    """For a start that does not fit: the plan that a build falls back on, or else one that edits reach."""
    if recipe := search.baseline.leaner(search.context.engine):
        remedy = f"a budget of {budget:,} B" if (budget := recipe.get("budget")) else "smaller tables"
        search.context.say(f"The start does not fit, and does with {remedy}.")
        return evolve(state, recipe=recipe)
    search.context.say("The start does not fit, so the search first looks for edits that save memory.")
    for state in search.slimmed(state):  # noqa: B020
        if not search.judge:  # These have not been validated.
            files.write(file, plain(state))
    return state


def _fresh(start: Planning, mapping: Given | None) -> Checkpoint:
    def normal(document: Document) -> Document:
        given = variant.recipe(
            start.graph, start.machine, start.scales, document, start.recipe_file, mapping=mapping
        )
        return evolve(start, recipe=given).planned().recipe.as_json()

    try:
        origin = recipe = normal(start.recipe)
    except NoRoom:  # One of its choices makes a shard that no tile can hold.
        origin, recipe = parse(start.recipe).as_json(), normal({})
    tiles = variant.read_mapping(mapping, start.machine)
    return Checkpoint(context_of(start.graph, start.machine, tiles), recipe, origin=origin)


def _resumed(
    context: Context, shown: str, start: Planning, mapping: Given | None, fresh: Checkpoint
) -> Checkpoint:
    """A saved recipe that the checkpoint has never seen was written since, and is the one to improve."""
    saved = files.given(context.root, shown)
    state = variant.read_state(saved, start.graph, start.machine, start.scales, mapping)
    state = evolve(state, origin=state.origin or fresh.origin)
    seen = state.origin, state.recipe, *state.visited
    written = parse(start.recipe).as_json()  # A release or a calibration may have changed its normal form.
    if "state" in context.variables or fresh.origin in seen or written in seen:
        return state
    kept = files.keep_copy(context.root / shown).relative_to(context.root)
    context.say(f"{start.recipe_file} has changed, so the search starts again. The old checkpoint is {kept}.")
    return fresh


def _evaluator(context: Context, baseline: Trial) -> AbstractContextManager[Evaluator]:
    if "scheduler" not in context.variables:
        return nullcontext(ThisMachine(context))
    from ipubuild.ipu.tasks.search.cluster import Cluster

    return closing(Cluster(context, context.variables["scheduler"], baseline))


def _save(context: Context, shown: str, recipe: Document) -> None:
    file = context.root / shown
    kept = f" The one before is {files.keep_copy(file).relative_to(context.root)}." if file.exists() else ""
    files.write(file, recipe)
    context.say(f"Saved {shown}.{kept}")
