"""The search that led to a package, from its checkpoint."""

import os
from typing import Any

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home
from ipubuild.core.tasks.checks import lock_names
from ipubuild.core.tasks.context import Context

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
        from ipubuild.ipu.charts.checkpoint import own  # It imports the whole planner.

        if state := own(context, name, plan, cycles):
            return found | {"steps": state.history, "attempts": state.attempts}
        remark = f"No search led to this package. {name} is of another model, recipe or compiler."
    except BuildError as error:
        remark = str(error)
    return found | {"remark": remark}
