"""What a dodo.py calls."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidDodoFile

if not find_spec("fcntl"):  # The imports below need it.
    raise InvalidDodoFile(
        "ipubuild needs file locks like those of Linux or macOS, and this Python has no fcntl."
    )

from ipubuild.core.declare.compiler import Compiler
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.host import cores
from ipubuild.core.output import protect_standard_streams
from ipubuild.core.plugin.console import Console, print_error
from ipubuild.core.plugin.doit_internals import Invocation, after_each_task
from ipubuild.core.plugin.reporter import Reporter
from ipubuild.core.plugin.selection import select
from ipubuild.core.plugin.session import Session
from ipubuild.core.plugin.tasks import Tasks
from ipubuild.core.rules.project import load_project

_FAILED, _SIGNALLED = 1, 128


def doit_config() -> dict[str, Any]:
    """For DOIT_CONFIG: a thread for each core, progress, and a database that overlapping runs can share."""
    return {
        "num_process": cores(),
        "par_type": "thread",
        "reporter": Reporter,
        "backend": "ipubuild",
        "dep_file": ".doit.db.json",
    }


def add_tasks(targets: Sequence[Target], compilers: Sequence[Compiler]) -> None:
    """Gives the running doit command the tasks of `targets`, and of every rule in rules/."""
    protect_standard_streams()
    invocation = Invocation.current()
    if invocation is None:
        return

    # By then the project's ordinary tasks are known, and with them which targets this command needs.
    def with_targets(execute: Callable[[], int | None]) -> int | None:
        _spare_the_collector(invocation)
        try:
            project = load_project(Path.cwd(), invocation.variables, targets, compilers)
            project.made = {
                os.path.normpath(project.root / file): task.name
                for task in invocation.tasks().values()
                for file in task.targets
            }
            session = Session(project, invocation)
            with _interruptible(session.console), closing(session):
                selected = select(tasks := Tasks(session))
                gc.freeze()  # The graph lasts until exit too.
                with after_each_task(session.task_ended):
                    if status := execute():
                        tasks.reports.write_owed()
                        return status
                skipped = [task.name for task in selected if task.was_skipped()]
                errors = [f"{name} did not run. If it is ignored, `doit forget` it." for name in skipped[:1]]
                for error in (errors := errors or tasks.conclude()):
                    print_error(error)
                return _FAILED if errors else status
        except BuildError as error:
            raise InvalidDodoFile(str(error)) from None
        except KeyboardInterrupt as interrupt:
            return _SIGNALLED + int(interrupt.args[0] if isinstance(interrupt, _Stop) else signal.SIGINT)

    invocation.intercept(with_targets)


def _spare_the_collector(invocation: Invocation) -> None:
    """Imports and results last until exit. Searching them for garbage would take a third of a large no-op."""
    gc.freeze()
    has_tasks = bool(invocation.tasks())  # Ordinary ones may count on it to close their files.
    if not has_tasks:
        gc.set_threshold(1_000_000)
    atexit.register(lambda: gc.unfreeze() if has_tasks or _has_open_files() else gc.freeze())


def _has_open_files() -> bool:
    """Only the collector flushes a file that dodo.py leaves open. Python opens none as inheritable."""

    def is_ours(name: str) -> bool:
        with suppress(OSError):  # The listing's own descriptor has gone.
            return not os.get_inheritable(int(name))
        return False

    with suppress(OSError):
        return any(map(is_ours, os.listdir("/dev/fd")))  # noqa: PTH208
    return True


class _Stop(KeyboardInterrupt):
    """Its argument is the signal's number."""


@contextmanager
def _interruptible(console: Console) -> Iterator[None]:
    """SIGTERM and SIGHUP end a build as Ctrl-C does, unless they are ignored or handled already."""

    def stop(number: int, _: object) -> None:
        if number != signal.SIGINT or not console.has_lent_terminal:  # Ctrl-C is then for the debugger.
            raise _Stop(number)

    is_main = threading.current_thread() is threading.main_thread()
    usual = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    numbers = [
        each for each in usual if is_main and usual[each] in (signal.SIG_DFL, signal.default_int_handler)
    ]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, usual[number])
