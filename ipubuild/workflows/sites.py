"""`sites:T`: everything that a recipe for the target can name, with its present value."""

import json
from collections.abc import Mapping
from typing import Any

from ipubuild.compiler.plan.recipe import Path, plain, shown
from ipubuild.stages.plan import Planning
from ipubuild.workflows.context import Context

_LONGEST = 72


def run(context: Context, planning: Mapping[str, Any]) -> None:
    """Entries that name nothing are passed over, since this is how their author finds the right names."""
    given = context.engine.load(planning, Planning)
    planned = given.planned(drop_stale=True)
    values = planned.mid.values
    lines: dict[str, list[str]] = {
        name: [] for name in ("", *(node.name for node in given.graph.operations()))
    }
    for path, made in planned.decisions.items():
        line = f"{'*' if made.value != made.default else ' '} {shown(path)} = {_short(made.value)}"
        if made.others:
            line += f"  (or {', '.join(map(_short, made.others))})"
        if _is_result(path):
            line += f"  # {values[path[2]].precision} {values[path[2]].layout}"
        lines.setdefault(made.operation, []).append(line)
    sections = [f"{name or 'defaults'}\n  " + "\n  ".join(each) for name, each in lines.items() if each]
    context.say("\n".join([*sections, f"* marks what {given.recipe_file} changes."]))


def _is_result(path: Path) -> bool:
    return path[:2] == ("owners", "results")


def _short(value: Any) -> str:
    text = json.dumps(plain(value))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
