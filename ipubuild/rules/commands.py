"""The target of a rule that has `[stage.NAME]` tables."""

import graphlib
from typing import Any

from ipubuild.engine.declare.command import command
from ipubuild.engine.declare.inputs import Built, Merged
from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.declare.target import Action, Target
from ipubuild.errors import BuildError, suggestion
from ipubuild.store.policy import check_table

_LISTS = ("run", "inputs", "outputs", "needs", "targets", "tools", "after", "secrets")
_KINDS: dict[str, tuple[Any, str]] = dict.fromkeys(_LISTS, (list, "a list of strings"))
_KINDS |= dict.fromkeys(("pool", "scratch", "exclusive"), (str, "a string"))
_KINDS["env"] = (list | dict, "a list of names or a table of strings")


def target(name: str, entries: dict[str, Any]) -> Target:
    check_table(entries, ["stage"], "A rule with stages")
    tables = entries["stage"]
    if not isinstance(tables, dict) or not tables:
        raise BuildError("Write each stage as a table, [stage.NAME].")
    for short in tables:
        _check_stage(short, tables)
    graph = {short: table.get("needs", ()) for short, table in tables.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise BuildError(f"These stages need each other: {' -> '.join(reversed(error.args[1]))}") from None
    stages: dict[str, Stage] = {}
    for short in order:
        settings = dict(tables[short])
        built = [Built(target) for target in settings.pop("targets", ())]
        settings["needs"] = [*(stages[need] for need in graph[short]), *built]
        stages[short] = command(f"{name}/{short}", **settings)
    verdicts = [stage for stage in stages.values() if stage.pool == "verdict"]
    # What a verdict judges is still delivered.
    used = {need for short, stage in stages.items() if stage.pool != "verdict" for need in graph[short]}
    outputs = Merged([stage for short, stage in stages.items() if short not in used])
    actions = (
        {"validate": Action("Run the target's checks", needs=verdicts, consults_team=True)}
        if verdicts
        else {}
    )
    return Target(name, outputs, actions=actions)


def _check_stage(short: str, tables: dict[str, Any]) -> None:
    table, where = tables[short], f"stage.{short}"
    check_table(table, _KINDS, where)
    if "run" not in table:
        raise BuildError(f'{where} needs a command, such as run = ["cc", "a.c"].')
    for setting, value in table.items():
        kind, words = _KINDS[setting]
        if not isinstance(value, kind) or not _holds_strings(value):
            raise BuildError(f"{where}.{setting} must be {words}, not {value!r}.")
    for need in table.get("needs", ()):
        if need not in tables:
            raise BuildError(f"{where} needs {need!r}, which is no stage here. {suggestion(need, tables)}")


def _holds_strings(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value.values() if isinstance(value, dict) else value))
