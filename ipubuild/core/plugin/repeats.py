"""Makes `build:T search:T build:T` do what three commands would.

doit does a task once, and the engine settles a stage once. That is not enough if a task edits what they read.
"""

from collections.abc import Iterator
from functools import partial

from ipubuild.core.declare.stage import Stage
from ipubuild.core.plugin.doit_internals import OwnTask
from ipubuild.core.plugin.tasks import Tasks


def with_repeats(names: list[str], tasks: Tasks) -> Iterator[str]:
    """Gives the command line's tasks, and adds those that bring each up to date with the edits before it."""
    done: set[str] = set()
    outdated: set[str] = set()
    for place, name in enumerate(names, 1):
        needed = tasks.order.in_order([name])
        for each in needed:
            if each in outdated and _is_repeated(each, tasks):
                yield _add(f"{each}, again for task {place}", tasks.own[each], tasks)
        yield name
        done.update(needed)
        outdated.difference_update(needed)
        if name in tasks.editing and place < len(names):
            outdated.update(done)
            yield _add(f"the edits of task {place}", None, tasks)


def _is_repeated(name: str, tasks: Tasks) -> bool:
    """The engine makes stages for whoever asks, but only a verdict's own task says that it failed."""
    stage = tasks.inputs.get(name)
    return stage.is_verdict if isinstance(stage, Stage) else name in tasks.own


def _add(name: str, repeated: OwnTask | None, tasks: Tasks) -> str:
    tasks.own[name] = OwnTask(name, partial(_catch_up, repeated, tasks))
    tasks.in_turn.add(name)
    return name


def _catch_up(repeated: OwnTask | None, tasks: Tasks) -> None:
    """A repeated delivery is an edit too, as another target may read its files."""
    if repeated:
        repeated.do_again()
    tasks.session.engine.reopen_outdated()
