"""`explain:T`: what a build would run, and why."""

from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.context import Context


def run(context: Context) -> None:
    engine, target = context.engine, context.target
    if (against := context.variables.get("against")) not in (None, "team"):
        raise BuildError(f"against={against} is not known. Write against=team.")
    notes = _against_team(context) if against else {}
    steps = engine.forecast().of_target(target)
    work = [step for step in steps if step.fate != "kept"]
    for step in work:
        context.say(f"{step.fate:11}  {step.name}: {step.reason}")
        if note := notes.get(step.name):
            context.say(f"{'':11}  {note}")
    kept = f"Stages kept: {len(steps) - len(work)}."
    context.say(kept if work else f"build/{target.name}/ is up to date: nothing would run. {kept}")


def _against_team(context: Context) -> dict[str, str]:
    from ipubuild.core.tasks.cache.sharing import required_remote

    with required_remote(context) as remote:
        remote.results.revocations()
        forecast = context.engine.forecast("blobs")
        notes = {
            stage.name: forecast.against_team(stage) for stage in forecast.stages(context.target.outputs)
        }
        remote.link.check()
    return notes
