"""The target of a rule that has `[stage.NAME]` tables."""

import graphlib
import os
from collections.abc import Iterator
from typing import Any

from ipubuild.core.declare import placeholders
from ipubuild.core.declare.command import command
from ipubuild.core.declare.inputs import Built, Merged
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Action, Target
from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.core.globs import quoted, taking_in
from ipubuild.core.rules import foreach, variables
from ipubuild.core.tables import Table

_GLOBS = ("inputs", "optional", "exclude", "subject")
_LISTS = (*_GLOBS, "run", "outputs", "needs", "targets", "after", "secrets")
_STRINGS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_LISTS, ((list,), "a list of strings")),
    **dict.fromkeys(("pool", "exclusive"), ((str,), "a string")),
    "tools": ((list, dict), "a list or a table of strings"),
    "foreach": ((str, list), "a glob or a list of them"),
}
_CHECKED_BY_THE_STAGE = ("trace", "network", "cpu", "shared", "timeout", "retries", "cores", "memory")
_SETTINGS = (*_STRINGS, *_CHECKED_BY_THE_STAGE, "env", "scratch", "deliver", "figures")


def target(name: str, entries: dict[str, Any], project: Project) -> Target:
    """Declares a rule's target. The project's `globs` gain each `foreach`."""
    given = project.variables
    top = Table(entries, file="").only("stage", "variables", "gate", "figures")
    tables = entries["stage"]
    if not isinstance(tables, dict) or not tables:
        raise BuildError("Write each stage as a table, [stage.NAME].")
    _check_stages(top.table("stage"))
    defaults = variables.defaults(top.table("variables"), tables)
    rule = _Rule(name, project, tables, {each: given.get(each, value) for each, value in defaults.items()})
    for short in _in_order(tables):
        rule.add(short)
    # What a verdict judges is still delivered.
    verdicts = [stage for stages in rule.stages.values() for stage in stages if stage.is_verdict]
    makers = [short for short, stages in rule.stages.items() if not stages[0].is_verdict]
    used = {need for short in makers for need in tables[short].get("needs", ())}
    outputs = Merged([each for short in rule.stages for each in rule.delivered(short, short not in used)])
    validate = Action("Run the target's checks", needs=verdicts, consults_team=True, delivers=True)
    actions = {"validate": validate} if verdicts else {}
    return Target(name, outputs, actions=actions, variables=[*defaults], defaults=defaults)


class _Rule:
    def __init__(self, name: str, project: Project, tables: dict[str, Any], values: dict[str, str]) -> None:
        self.stages: dict[str, list[Stage]] = {}  # For each table.
        self._name, self._project, self._tables, self._variables = name, project, tables, values
        self._patterns: dict[str, set[str]] = {}  # For each foreach table.
        self._by_file: dict[str, dict[str, Stage]] = {}  # Likewise.
        self._delivering: dict[Stage, list[str] | bool] = {}
        self._outputs: dict[str, dict[str, str]] = {}  # For each foreach table: the file behind each.
        self._escapable = {name: f"{{{name}}}" for name, table in tables.items() if "foreach" in table}

    def add(self, short: str) -> None:
        """Declares one table's stages. The tables that it needs must have been added."""
        table = dict(self._tables[short])
        known = [*self._variables, *self._escapable, *_tool_names(table)]
        known += variables.OF_A_FILE if "foreach" in table else ()
        placeholders.refuse_misspelt(table, known, f"stage.{short}")
        patterns = placeholders.filled(table.pop("foreach", None), self._variables)
        if patterns is None:
            self.stages[short] = [self._stage(short, self._settings(short, table, {}))]
            return
        self._project.globs += (patterns := [patterns] if isinstance(patterns, str) else patterns)
        self._patterns[short] = set(patterns)
        with prefixed(f"stage.{short}.foreach"):
            files = foreach.files(self._project.root, patterns, self._project.made)
        may_change = table.get("after") or self._project.made or any("build/" in each for each in patterns)
        checks = [foreach.still(self._project.root, patterns, files)] if may_change else []
        self.stages[short], self._outputs[short] = [], {}
        for file in files:
            settings = self._settings(short, table, {"file": file, "stem": os.path.splitext(file)[0]})  # noqa: PTH122
            settings["inputs"] = [quoted(file), *settings.get("inputs", ())]
            settings["needs"] += checks
            self.stages[short].append(stage := self._stage(f"{short}/{foreach.label(file)}", settings))
            self._by_file.setdefault(short, {})[file] = stage
            for output in settings.get("outputs", ()):
                if (other := self._outputs[short].setdefault(output, file)) != file:
                    raise BuildError(f"stage.{short} would write {output} for both {other} and {file}.")

    def delivered(self, short: str, is_final: bool) -> Iterator[Any]:
        """Gives the stages, or those of their outputs, that go to build/T/."""
        for stage in self.stages[short]:
            if isinstance(chosen := self._delivering.get(stage, is_final), list):
                yield {name: stage[name] for name in chosen}
            elif chosen:
                yield stage

    def _stage(self, name: str, settings: dict[str, Any]) -> Stage:
        chosen = settings.pop("deliver", None)
        stage = command(f"{self._name}/{name}", **settings)
        if isinstance(chosen, list):
            chosen = list(map(os.path.normpath, chosen))
            is_output = taking_in([quoted(output) for output in settings.get("outputs", ())])
            if strays := [each for each in chosen if not is_output(each)]:
                raise BuildError(f"{stage.name} cannot deliver {strays[0]}, which is none of its outputs.")
        if chosen is not None:
            self._delivering[stage] = chosen
        return stage

    def _settings(self, short: str, table: dict[str, Any], of_file: dict[str, str]) -> dict[str, Any]:
        values = self._variables | of_file
        settings: dict[str, Any] = placeholders.filled(table, values) if values else dict(table)
        if tools := _tool_names(table):  # Their placeholders are filled when the command runs.
            values = {name: placeholders.escaped(values[name], tools) for name in values.keys() - tools}
            settings["env"] = placeholders.filled(table.get("env", ()), values)
        settings["run"] = [each for word in table["run"] for each in self._words(short, word, values)]
        for setting in filter(table.__contains__, _GLOBS):
            in_globs = self._variables | {name: quoted(text) for name, text in of_file.items()}
            settings[setting] = placeholders.filled(table[setting], in_globs)
        for number in "cores", "retries":  # A variable may have given it.
            if settings.get(number) != table.get(number) and str(settings[number]).isdecimal():
                settings[number] = int(settings[number])
        needs = [stage for need in table.get("needs", ()) for stage in self._needed(short, need, of_file)]
        return settings | {"needs": [*needs, *map(Built, settings.pop("targets", ()))]}

    def _needed(self, short: str, need: str, of_file: dict[str, str]) -> list[Stage]:
        """Two tables with the same globs are paired, file by file, unless the command asks for all."""
        is_paired = of_file and self._patterns.get(need) == self._patterns[short]
        if is_paired and f"{{{need}}}" not in self._tables[short]["run"]:
            return [self._by_file[need][of_file["file"]]]
        return self.stages[need]

    def _words(self, short: str, word: str, values: dict[str, str]) -> list[str]:
        if "{" not in word:
            return [word]
        for name in placeholders.mentioned(word):
            if name in values or name not in self._escapable:
                continue
            if name not in self._tables[short].get("needs", ()):
                raise BuildError(f"stage.{short} has {{{name}}} in run, so add {name!r} to its needs.")
            if word != f"{{{name}}}":
                raise BuildError(
                    f"stage.{short}: {{{name}}} stands for several files, so it must be a word of its own. "
                    'A shell script can take them as "$@".'
                )
            return list(map(variables.as_path, self._outputs[name]))
        return [variables.argument(word, self._escapable | values)]


def _tool_names(table: dict[str, Any]) -> list[str]:
    return list(tools) if isinstance(tools := table.get("tools"), dict) else []


def _in_order(tables: dict[str, Any]) -> list[str]:
    graph = {short: table.get("needs", ()) for short, table in tables.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise BuildError(f"These stages need each other: {' -> '.join(reversed(error.args[1]))}") from None


def _check_stages(stages: Table) -> None:
    for short in stages.entries:
        stage = stages.table(short).only(*_SETTINGS)
        if "run" not in stage.entries:
            raise stages.fault(short, 'needs a command, such as run = ["cc", "a.c"].')
        for setting in filter(_STRINGS.__contains__, stage.entries):
            stage.check_strings(setting, *_STRINGS[setting])
        if not isinstance(stage.entries.get("deliver", True), bool):
            stage.check_strings("deliver", (list,), "true, false or a list of outputs")
        for need in stage.entries.get("needs", ()):
            if need not in stages.entries:
                hint = suggestion(need, stages.entries)
                raise stages.fault(short, f"needs {need!r}, which is no stage here. {hint}")
