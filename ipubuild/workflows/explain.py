"""`explain:T`: what a build would run, and why."""

from ipubuild.workflows.context import Context


def run(context: Context) -> None:
    steps = context.engine.forecast().of_target(context.target)
    work = [step for step in steps if step.fate != "kept"]
    for step in work:
        context.say(f"{step.fate:11}  {step.name}: {step.reason}")
    kept = f"Stages kept: {len(steps) - len(work)}."
    context.say(kept if work else f"build/{context.target.name}/ is up to date: nothing would run. {kept}")
