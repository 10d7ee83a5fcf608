"""Carries out one doit command, with the tasks of ipubuild's that it needs."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from doit.exceptions import InvalidDodoFile

from ipubuild.core import observed
from ipubuild.core.declare.compiler import Compiler
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.output import print_error
from ipubuild.core.plugin.console import Console
from ipubuild.core.plugin.doit_internals import Invocation, after_each_task
from ipubuild.core.plugin.selection import select
from ipubuild.core.plugin.session import Session
from ipubuild.core.plugin.snapshot import Snapshot
from ipubuild.core.plugin.tasks import Tasks
from ipubuild.core.rules.project import load_project
from ipubuild.core.store.cache import NO_TRAFFIC

_FAILED, _SIGNALLED = 1, 128


def carry_out(
    invocation: Invocation,
    execute: Callable[[], int | None],
    targets: Sequence[Target],
    compilers: Callable[[], Sequence[Compiler]],
    snapshot: Snapshot | None,
) -> int | None:
    """Returns the exit status. It saves the `snapshot` if the same command would now do nothing."""
    if snapshot:
        observed.begin(snapshot.notes)
        observed.exists(invocation.database)  # It says which tasks are ignored.
    try:
        project = load_project(Path.cwd(), invocation.variables, targets, compilers())
        project.made = {
            os.path.normpath(project.root / file): task.name
            for task in invocation.tasks().values()
            for file in task.targets
        }
        session = Session(project, invocation, snapshot.unedited if snapshot else {})
        with _interruptible(session.console), closing(session):
            status = _run(tasks := Tasks(session), execute)
            is_known = snapshot and snapshot.opaque.isdisjoint(project.in_use())
            no_op = session.next_no_op() if is_known and not status else None
        if snapshot and no_op is not None:
            report = {"stages": [row for row, _ in no_op.values()]} | NO_TRAFFIC
            outputs = [outputs for _, outputs in no_op.values()] if tasks.may_narrow else []
            snapshot.save(tasks.said_by_a_no_op(), report, outputs)
        return status
    except BuildError as error:
        raise InvalidDodoFile(str(error)) from None
    except KeyboardInterrupt as interrupt:
        return _SIGNALLED + int(interrupt.args[0] if isinstance(interrupt, _Stop) else signal.SIGINT)
    finally:
        observed.give_up()


def _run(tasks: Tasks, execute: Callable[[], int | None]) -> int | None:
    selected = select(tasks)
    gc.freeze()  # The graph lasts until exit too.
    with after_each_task(tasks.session.task_ended):
        if status := execute():
            tasks.reports.write_owed()
            return status
    skipped = [task.name for task in selected if task.was_skipped()]
    errors = [f"{name} did not run. If it is ignored, `doit forget` it." for name in skipped[:1]]
    for error in (errors := errors or tasks.conclude()):
        print_error(error)
    return _FAILED if errors else status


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
