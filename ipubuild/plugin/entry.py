"""What a dodo.py calls."""

import gc
from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidDodoFile

if not find_spec("fcntl"):  # The imports below need it.
    raise InvalidDodoFile(
        "ipubuild needs file locks like those of Linux or macOS, and this Python has no fcntl."
    )

from ipubuild.engine.declare.target import Target
from ipubuild.errors import BuildError
from ipubuild.machine import cores
from ipubuild.output import protect_standard_streams
from ipubuild.plugin.console import print_error
from ipubuild.plugin.doit_internals import Invocation
from ipubuild.plugin.reporter import Reporter
from ipubuild.plugin.selection import select
from ipubuild.plugin.session import Session
from ipubuild.plugin.tasks import Tasks
from ipubuild.rules.project import load_project

_FAILED, _INTERRUPTED = 1, 130


def doit_config() -> dict[str, Any]:
    """For DOIT_CONFIG: a thread for each core, progress, and a database that overlapping runs can share."""
    return {
        "num_process": cores(),
        "par_type": "thread",
        "reporter": Reporter,
        "backend": "ipubuild",
        "dep_file": ".doit.db.json",
    }


def tasks(*targets: Target) -> None:
    """Call it once, in a task creator. It adds the tasks of `targets` and of every rule in rules/."""
    protect_standard_streams()
    invocation = Invocation.current()
    if invocation is None:
        return
    # Imports and the graph last until exit. Searching them for garbage would take a fifth of a no-op.
    gc.freeze()
    gc.set_threshold(100_000)

    # By then the project's ordinary tasks are known, and with them which targets this command needs.
    def with_targets(execute: Callable[[], int | None]) -> int | None:
        try:
            project = load_project(Path.cwd(), invocation.variables, targets)
            with closing(Session(project, invocation)) as session:
                selected = select(Tasks(session))
                status = execute()
                if not status and (skipped := [task.name for task in selected if task.was_skipped()]):
                    print_error(f"{skipped[0]} did not run. If it is ignored, `doit forget` it.")
                    return _FAILED
                return status
        except BuildError as error:
            raise InvalidDodoFile(str(error)) from None
        except KeyboardInterrupt:
            return _INTERRUPTED

    invocation.intercept(with_targets)
