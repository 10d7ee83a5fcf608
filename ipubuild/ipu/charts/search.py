"""The search that led to a package, from its checkpoint."""

import os
from typing import Any

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import expand_home
from ipubuild.core.tables import parse_json
from ipubuild.core.tasks.checks import lock_names
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.plan.recipe import parse
from ipubuild.ipu.compiler.search import checkpoint
from ipubuild.ipu.stages.plan import Planning
from ipubuild.ipu.stages.variant import read_mapping
from ipubuild.ipu.tasks.search.files import given

_PLAN = "ipubuild.ipu.stages.plan:plan"


def describe(context: Context, cycles: int) -> dict[str, Any] | None:
    """None for a target that has no search. A damaged checkpoint costs the page only this part."""
    target = context.target
    plan = next((node for node in target.nodes() if node.name == f"{target.name}/plan"), None)
    if not isinstance(plan, Stage) or plan.function != _PLAN:
        return None
    name = context.variables.get("state", f"build/{target.name}.search.json")
    is_variant = lock_names.chosen(context, target)
    found = {"steps": [], "attempts": 0, "remark": "", "start": "" if is_variant else target.name}
    try:
        if not os.path.lexists(context.root / expand_home(name, f"state={name}")):
            return found
        if state := _own(context, name, context.engine.load(plan.args, Planning), cycles):
            return found | {"steps": state.history, "attempts": state.attempts}
        remark = f"No search led to this package. {name} is of another model, recipe or compiler."
    except BuildError as error:
        remark = str(error)
    return found | {"remark": remark}


def _own(context: Context, name: str, planning: Planning, cycles: int) -> checkpoint.Checkpoint | None:
    """The checkpoint, if it ended at this package's graph, recipe and cycles."""
    mapping = given(context.root, context.variables["mapping"]) if "mapping" in context.variables else None
    document = parse_json(given(context.root, name).content, name)
    tiles = read_mapping(mapping, planning.machine)
    with prefixed(name):
        try:
            state = checkpoint.read(document, planning.graph, planning.machine, planning.scales, tiles)
        except checkpoint.OtherContext:
            return None
    # A search that gains nothing saves no recipe, and its own is the saved one with every choice filled in.
    has_recipe = state.recipe in (parse(planning.recipe).as_json(), state.origin)
    return state if has_recipe and all(last.cycles == cycles for last in state.history[-1:]) else None
