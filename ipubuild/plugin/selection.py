"""Gives a doit command the tasks that it needs, and refuses a command line that would quietly do less."""

import fnmatch
from typing import Any

from ipubuild.engine.declare.stage import in_order, mentioned
from ipubuild.errors import BuildError, suggestion
from ipubuild.plugin.graph import Graph


def select(graph: Graph) -> list[str]:
    """Returns the names of ipubuild's tasks that must finish for the run to count as a success."""
    session, command = graph.session, graph.session.invocation.command
    ordinary = {task.name: task for task in command.task_list}
    for task in ordinary.values():
        task.task_dep += [name for name in _builders(task.file_dep, graph) if name not in task.task_dep]
    if command.sel_tasks is None:
        command.sel_tasks = [*ordinary, "build"]
    _add_targets(graph, ordinary)
    graph.add_groups()
    if clashes := sorted(ordinary.keys() & graph.tasks.keys()):
        raise BuildError(f"dodo.py has a task named {clashes[0]!r}, and so has ipubuild. Rename yours.")
    command.task_list += graph.tasks.values()
    if not session.invocation.runs:
        _pass_on_forgetting(graph)
        if command.name != "help":
            for name in session.invocation.arguments:
                _matches(name, graph, ordinary)
        return []
    selected = _check_selection(graph, ordinary)
    if not ordinary.keys() & selected:  # Ordinary tasks may read any variable.
        known = {variable for name in selected for variable in graph.variables.get(name, ())}
        for variable in session.invocation.variables.keys() - known:
            raise BuildError(
                f"{' '.join(selected)} takes no variable {variable!r}. {suggestion(variable, known)}"
            )
    _keep_order(selected, graph, {**ordinary, **graph.tasks})
    own = [graph.tasks[name] for name in selected if name in graph.tasks]
    members = [graph.tasks[name] for task in own if task.has_subtask for name in task.task_dep]
    return [task.name for task in (*own, *members) if task.actions]


def _builders(files: Any, graph: Graph) -> list[str]:
    folders = {parts[1] for file in files if len(parts := file.split("/")) > 2 and parts[0] == "build"}
    return [f"build:{name}" for name in sorted(folders.intersection(graph.session.project.names()))]


def _add_targets(graph: Graph, ordinary: dict[str, Any]) -> None:
    """Reads only the rules that are named, unless something might stand for any of them."""
    project, invocation = graph.session.project, graph.session.invocation
    targets = project.names()
    names = [*invocation.command.sel_tasks]
    names += [
        name for task in ordinary.values() for name in (*task.task_dep, *task.setup_tasks, *task.wild_dep)
    ]
    named = {name.partition(":")[2] for name in names if name not in ordinary and name not in graph.tasks}
    asked = {name.partition(":")[2] for name in invocation.command.sel_tasks}
    is_open = any(task.loader or task.calc_dep for task in ordinary.values()) or not named <= set(targets)
    is_open |= any(name in graph.builders for name in names)
    for name in targets:
        if name in named or is_open or not invocation.runs:
            try:
                graph.add_target(name)
            except BuildError as error:
                if invocation.runs and name in asked:
                    raise
                graph.add_broken_target(name, error)


def _check_selection(graph: Graph, ordinary: dict[str, Any]) -> list[str]:
    """Drops repeats, at which doit would drop the rest of the command line."""
    command = graph.session.invocation.command
    words: list[str] = []
    selected: list[str] = []
    for index, word in enumerate(command.sel_tasks):
        names = _builders([word], graph) or _matches(word, graph, ordinary)
        fresh = [name for name in names if name not in selected]
        words += fresh
        selected += fresh
        task = ordinary.get(word)
        if task and (task.params or task.creator_params or task.pos_arg):
            # Only doit can tell this task's arguments from the tasks that follow it.
            words += command.sel_tasks[index + 1 :]
            break
    command.sel_tasks = words
    return selected


def _keep_order(selected: list[str], graph: Graph, tasks: dict[str, Any]) -> None:
    """Tasks run side by side, but `calibrate:T build:T` or `build:T cache:stats` must mean what it says."""
    if len(selected) < 2 or not graph.in_turn.intersection(selected):
        return
    earlier: list[str] = []
    awaited: list[str] = []
    for name in filter(tasks.__contains__, selected):
        pending = [name]
        while pending:
            if (task := tasks.get(pending.pop())) and task.name not in graph.turns:
                graph.turns[task.name] = len(earlier)
                pending += [*task.task_dep, *task.setup_tasks]
                task.task_dep += earlier if name in graph.in_turn else awaited
        earlier.append(name)
        awaited = [name] if name in graph.in_turn else awaited


def _matches(word: str, graph: Graph, ordinary: dict[str, Any]) -> list[str]:
    verb, _, target = word.partition(":")
    is_delayed = (verb in ordinary and ordinary[verb].loader) or any(
        task.loader and task.loader.target_regex for task in ordinary.values()
    )
    if word in ordinary or word in graph.tasks or any(word in task.targets for task in ordinary.values()):
        return [word]
    names = [*ordinary, *graph.tasks]
    if "*" in word and (found := fnmatch.filter(names, word)):
        return found
    if is_delayed:
        return [word]
    if word.startswith("-"):
        raise BuildError(f"{word} comes after a task's name. Put doit's options first.")
    targets = graph.session.project.names()
    if target and verb in graph.tasks and target not in targets:
        raise BuildError(f"There is no target {target!r}. {suggestion(target, targets)}")
    raise BuildError(f"There is no task {word!r}. {suggestion(word, names)}")


def _pass_on_forgetting(graph: Graph) -> None:
    """`forget` and `clean --forget` tell doit's database, on which no stage relies."""
    database = graph.session.invocation.command.dep_manager
    remove, remove_all = database.remove, database.remove_all

    def forget(name: str) -> None:
        remove(name)
        if inputs := graph.inputs.get(name):
            nodes = in_order(inputs) if name.startswith("build:") else mentioned(inputs)
            graph.session.engine.journal.forget(nodes)

    def forget_all() -> None:
        remove_all()
        for name in graph.inputs:
            forget(name)

    database.remove, database.remove_all = forget, forget_all
