"""What a dodo.py calls."""

import functools
import gc
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidDodoFile

from ipubuild.engine.declare.stage import Target
from ipubuild.errors import BuildError
from ipubuild.machine import cores
from ipubuild.plugin.console import print_error
from ipubuild.plugin.graph import Graph
from ipubuild.plugin.invocation import Invocation
from ipubuild.plugin.reporter import Reporter
from ipubuild.plugin.selection import select
from ipubuild.plugin.session import Session
from ipubuild.rules import load_project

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
    invocation = Invocation.current()
    if invocation is None:
        return
    # Imports and the graph last until exit. Searching them for garbage would take a fifth of a no-op.
    gc.freeze()
    gc.set_threshold(100_000)
    command = invocation.command
    execute = command._execute
    if hasattr(execute, "__wrapped__"):
        raise InvalidDodoFile("Call ipubuild.tasks once, with all the targets.")

    # By then the project's ordinary tasks are known, and with them which targets this command needs.
    @functools.wraps(execute)
    def with_targets(**options: Any) -> int | None:
        if "par_type" in options:
            options["par_type"] = "thread"  # The tasks share one engine, and stages have their own processes.
        try:
            project = load_project(Path.cwd(), invocation.variables, targets)
            with Session(project, invocation) as session:
                selected = select(Graph(session))
                status: int | None = execute(**options)
                if not status and (skipped := [name for name in selected if name not in session.finished]):
                    print_error(f"{skipped[0]} did not run. If it is ignored, `doit forget` it.")
                    return _FAILED
                return status
        except BuildError as error:
            raise InvalidDodoFile(str(error)) from None
        except KeyboardInterrupt:
            return _INTERRUPTED

    command._execute = with_targets
