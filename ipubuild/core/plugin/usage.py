"""The variables that `doit help TASK` lists."""

import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ipubuild.core.declare.target import Action, Target, Variables
from ipubuild.core.plugin.tasks import Tasks
from ipubuild.core.tasks import catalog

ANY = "VALUE"  # It stands in where there is no example.


class Row(NamedTuple):
    name: str
    example: str
    doc: str


def describe(task: str, tasks: Tasks) -> str:
    """Returns the lines that follow the task's own, if it takes any variable."""
    found = [(f"{row.name}={shlex.quote(row.example)}", row.doc) for row in dict.fromkeys(rows(task, tasks))]
    width = max((len(setting) for setting, _ in found), default=0)
    lines = [f"  {setting:{width}}  {doc}".rstrip() for setting, doc in found]
    return "\n".join(["", "", "Variables, each with an example:", *lines]) if lines else ""


def rows(task: str, tasks: Tasks) -> Iterator[Row]:
    """Gives the task's own variables and then its targets', less any that it would accept and not use."""
    if tasks.own[task].has_subtask:
        for member in tasks.own[task].task_dep:
            yield from rows(member, tasks)
        return
    action, target = tasks.actions.get(task, Action("")), tasks.owner(task)
    defaults = target.defaults if target else {}
    own = [_row(name, action.variables) for name in action.variables if name not in defaults]
    if "scheduler" in tasks.variables[task] and "scheduler" not in action.variables:
        own.append(_row("scheduler", catalog.SCHEDULER))
    yield from own
    inherited = [(name, target) for name in target.variables] if target and action.inherits == "all" else []
    if action.inherits != "none":
        inherited += tasks.inherited([task], task in catalog.FOR_THE_PROJECT)
    names = {row.name for row in own}
    yield from (_of_target(name, each) for name, each in inherited if name not in names)


def _of_target(name: str, target: Target) -> Row:
    if (default := target.defaults.get(name)) is None:
        return _row(name, target.variables)
    return Row(name, default or ANY, f"A variable of rules/{target.name}.toml. The default is {default!r}")


def _row(name: str, variables: Variables) -> Row:
    return Row(name, *variables[name]) if isinstance(variables, Mapping) else Row(name, ANY, "")
