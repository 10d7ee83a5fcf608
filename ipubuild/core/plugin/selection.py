"""Gives a doit command the tasks that it needs, and refuses a command line that would quietly do less."""

import fnmatch
from typing import Any

from ipubuild.core import observed
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.plugin import doit_internals
from ipubuild.core.plugin.doit_internals import OwnTask, dependencies, is_delayed, may_yet_make
from ipubuild.core.plugin.tasks import Tasks
from ipubuild.core.tasks import catalog


def select(tasks: Tasks) -> list[OwnTask]:
    """Returns ipubuild's tasks that must finish for the run to count as a success."""
    invocation, ordinary = tasks.session.invocation, tasks.ordinary
    for task in ordinary.values():
        task.task_dep += [name for name in _builders(task.file_dep, tasks) if name not in task.task_dep]
    words = [*ordinary, "build"] if invocation.selection is None else invocation.selection
    _add_targets(words, tasks)
    tasks.put_in_order()
    tasks.add_groups()
    if clashes := sorted(ordinary.keys() & tasks.own.keys()):
        raise BuildError(f"dodo.py has a task named {clashes[0]!r}, and so has ipubuild. Rename yours.")
    if not invocation.runs:
        invocation.add(tasks.own.values(), words)
        doit_internals.on_forgetting(tasks.forget, tasks.inputs)
        for name in invocation.arguments:
            if not invocation.is_help:
                _matches(name, tasks)
            elif name in tasks.own:
                from ipubuild.core.plugin import usage

                tasks.own[name].doc += usage.describe(name, tasks)
        return []
    named, rest = _check_selection(words, tasks)
    selected = list(dict.fromkeys(named))
    if not ordinary.keys() & selected:  # Ordinary tasks may read any variable.
        _check_variables(selected, tasks)
    if "cache:gc" in selected:
        _refuse_shared_variables("cache:gc", selected, tasks)
    tasks.order.refuse_cycles(selected)
    needed = tasks.needed = tasks.order.with_dependencies(selected)
    if rest or not all(name in tasks.own and name not in tasks.actions for name in needed):
        observed.give_up()  # Only stages and deliveries are known to do nothing when nothing has changed.
    tasks.reports.expect(needed)
    tasks.session.only_reports = all(name in tasks.reports.targets or name == "report" for name in selected)
    tasks.session.only_delivers = all(name.partition(":")[0] == "build" for name in selected)
    tasks.session.only_asks = tasks.asking.issuperset(selected)
    tasks.session.consults_team = not tasks.consulting.isdisjoint(needed)
    tasks.session.from_empty = not tasks.from_empty.isdisjoint(needed)
    if any("scheduler" in tasks.variables.get(name, ()) for name in selected):
        tasks.session.scheduler = invocation.variables.get("scheduler")
    if not tasks.editing.isdisjoint(named[:-1]):
        from ipubuild.core.plugin.repeats import with_repeats

        named = list(with_repeats(named, tasks))
    turns = list(dict.fromkeys(named))  # At a task that is named twice, doit would drop the rest.
    invocation.add(tasks.own.values(), [*turns, *rest])
    _keep_order(turns, tasks)
    own = [tasks.own[name] for name in selected if name in tasks.own]
    members = [tasks.own[name] for task in own if task.has_subtask for name in task.task_dep]
    return own + members


def _check_variables(selected: list[str], tasks: Tasks) -> None:
    given = tasks.session.invocation.variables
    known = {variable for name in selected for variable in tasks.variables.get(name, ())}
    if not (unknown := given.keys() - known - {catalog.NO_VERDICTS, catalog.MEASURE}):
        return
    is_for_all = not catalog.FOR_THE_PROJECT.keys().isdisjoint(selected)
    known.update(name for name, _ in tasks.inherited(selected, is_for_all))
    for variable in unknown - known:
        hint = suggestion(variable, known)
        raise BuildError(f"{' '.join(selected)} takes no variable {variable!r}. {hint}")


def _refuse_shared_variables(name: str, selected: list[str], tasks: Tasks) -> None:
    """A task that removes things must not act on a value that was meant for another, such as a rule's."""
    for variable in tasks.session.invocation.variables.keys() & tasks.variables[name]:
        for other in (each for each in selected if each != name):
            inherited = dict(tasks.inherited([other], other in tasks.builders))
            if variable in inherited or variable in tasks.variables.get(other, ()):
                raise BuildError(f"{variable}= is a variable of both {name} and {other}. Run them apart.")


def _builders(files: Any, tasks: Tasks) -> list[str]:
    folders = {parts[1] for file in files if len(parts := file.split("/")) > 2 and parts[0] == "build"}
    return [f"build:{name}" for name in sorted(folders.intersection(tasks.session.project.names()))]


def _add_targets(words: list[str], tasks: Tasks) -> None:
    """Reads only the rules that are named, unless something might stand for any of them."""
    project, invocation, ordinary = tasks.session.project, tasks.session.invocation, tasks.ordinary
    targets = project.names()
    watched = {f"watch:{name}": name for name in targets if f"watch:{name}" in words}
    words = [word for word in words if word not in watched]
    names = [*words, *(name for task in ordinary.values() for name in dependencies(task))]
    named = {name.partition(":")[2] for name in names if name not in ordinary and name not in tasks.own}
    asked = {name.partition(":")[2] for name in words}
    is_open = any(is_delayed(task) or task.calc_dep for task in ordinary.values())
    is_open |= not named <= set(targets) or any(name in tasks.builders for name in names)
    for name in targets:
        if name in named or is_open or not invocation.runs:
            try:
                tasks.add_target(name)
            except BuildError as error:
                if invocation.runs and name in asked:
                    if f"report:{name}" in words or "report" in words:
                        tasks.reports.write(name)
                    raise
                tasks.add_broken_target(name, error)
    for name in watched.values():
        tasks.add_watch(name)


def _check_selection(asked: list[str], tasks: Tasks) -> tuple[list[str], list[str]]:
    """Returns the tasks that the words name, and the words that are left to doit."""
    named: list[str] = []
    for index, word in enumerate(asked):
        named += _builders([word], tasks) or _matches(word, tasks)
        if word in tasks.ordinary and doit_internals.takes_arguments(tasks.ordinary[word]):
            # Only doit can tell this task's arguments from the tasks that follow it.
            return named, asked[index + 1 :]
    return named, []


def _keep_order(selected: list[str], tasks: Tasks) -> None:
    """Tasks run side by side, but `calibrate:T build:T` or `build:T cache:stats` must mean what it says."""
    if len(selected) < 2 or not tasks.in_turn.intersection(selected):
        return
    earlier: list[str] = []
    awaited: list[str] = []
    known = tasks.ordinary | tasks.own
    for name in filter(known.__contains__, selected):
        pending = [name]
        while pending:
            if (task := known.get(pending.pop())) and task.name not in tasks.turns:
                tasks.turns[task.name] = len(earlier)
                pending += dependencies(task)
                task.task_dep += earlier if name in tasks.in_turn else awaited
        earlier.append(name)
        awaited = [name] if name in tasks.in_turn else awaited


def _matches(word: str, tasks: Tasks) -> list[str]:
    verb, _, target = word.partition(":")
    ordinary = tasks.ordinary
    if word in ordinary or word in tasks.own or any(word in task.targets for task in ordinary.values()):
        return [word]
    names = [*ordinary, *tasks.own]
    if "*" in word and (found := fnmatch.filter(names, word)):
        return found
    if any(may_yet_make(task, word) for task in ordinary.values()):
        return [word]
    if word.startswith("-"):
        raise BuildError(f"{word} comes after a task's name. Put doit's options first.")
    targets = tasks.session.project.names()
    if target and verb in tasks.own and target not in targets:
        raise BuildError(f"There is no target {target!r}. {suggestion(target, targets)}")
    raise BuildError(f"There is no task {word!r}. {suggestion(word, names)}")
