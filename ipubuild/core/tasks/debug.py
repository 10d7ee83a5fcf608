"""`debug:T stage=S [profile=FILE]`: runs one stage by hand, and keeps nothing."""

from ipubuild.core.declare.stage import Command, Family, Stage
from ipubuild.core.errors import BuildError, listed, suggestion
from ipubuild.core.files import expand_home
from ipubuild.core.tasks.context import Context


def run(context: Context) -> None:
    stage = _stage(context)
    name = None if "profile" in context.target.defaults else context.variables.get("profile")
    if name is None:
        context.engine.debug(stage, None)
        return
    if isinstance(stage.function, Command):
        raise BuildError(f"profile= is for Python stages. For {stage.name}, run a profiler in its shell.")
    file = context.root / expand_home(name, f"profile={name}")
    if file.is_dir() or not file.parent.is_dir():
        raise BuildError(f"profile={name} must name a file, in a folder that exists.")
    context.engine.debug(stage, file)
    context.say(f"Wrote {name}. Read it with: python -m pstats {name}")


def _stage(context: Context) -> Stage:
    target, asked = context.target, context.variables.get("stage")
    prefix, nodes = f"{target.name}/", target.nodes()
    wanted = (f"{asked}/", f"{prefix}{asked}/")
    for family in [node for node in nodes if isinstance(node, Family)]:
        if any(name.startswith(f"{family.name}/") for name in wanted):
            nodes += context.engine.members(family).values()
    stages = {node.name.removeprefix(prefix): node for node in nodes if isinstance(node, Stage)}
    if not asked:
        raise BuildError(f"Say which stage: debug:{target.name} stage=S. {suggestion('', stages)}")
    if stage := stages.get(asked) or stages.get(asked.removeprefix(prefix)):
        return stage
    if members := [name for name, each in stages.items() if each.name.startswith(wanted)]:
        raise BuildError(f"{asked} is several stages. Name one: {listed(members, 5)}.")
    raise BuildError(f"{target.name} has no stage {asked!r}. {suggestion(asked, stages)}")
