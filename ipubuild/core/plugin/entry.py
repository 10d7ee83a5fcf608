"""What a dodo.py calls. It imports the engine only once the quick no-op has failed."""

import atexit
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from doit.exceptions import InvalidDodoFile

if not find_spec("fcntl"):  # The imports below need it.
    raise InvalidDodoFile(
        "ipubuild needs file locks like those of Linux or macOS, and this Python has no fcntl."
    )

from ipubuild.core.host import cores
from ipubuild.core.output import protect_standard_streams
from ipubuild.core.plugin.doit_internals import Invocation
from ipubuild.core.plugin.reporter import Reporter
from ipubuild.core.plugin.snapshot import Snapshot

if TYPE_CHECKING:
    from ipubuild.core.declare.compiler import Compiler
    from ipubuild.core.declare.target import Target


def doit_config() -> dict[str, Any]:
    """For DOIT_CONFIG: a thread for each core, progress, and a database that overlapping runs can share."""
    return {
        "num_process": cores(),
        "par_type": "thread",
        "reporter": Reporter,
        "backend": "ipubuild",
        "dep_file": ".doit.db.json",
    }


def add_tasks(
    targets: Sequence["Target"], compilers: Sequence["Compiler"], built_in: Callable[[], "Compiler"]
) -> None:
    """Gives the running doit command the tasks of `targets`, and of every rule in rules/."""
    protect_standard_streams()
    invocation = Invocation.current()
    if invocation is None:
        return

    # By then the project's ordinary tasks are known, and with them which targets this command needs.
    def with_targets(execute: Callable[[], int | None]) -> int | None:
        _spare_the_collector(invocation)
        is_plain = invocation.is_plain_run and invocation.reporter is Reporter
        snapshot = Snapshot(invocation, targets, compilers) if is_plain else None
        if snapshot and snapshot.replay():
            return 0
        from ipubuild.core.plugin.command import carry_out

        return carry_out(invocation, execute, targets, lambda: [*compilers, built_in()], snapshot)

    invocation.intercept(with_targets)


def _spare_the_collector(invocation: Invocation) -> None:
    """Imports and results last until exit. Searching them for garbage would take a third of a large no-op."""
    gc.freeze()
    has_tasks = bool(invocation.tasks())  # Ordinary ones may count on it to close their files.
    if not has_tasks:
        gc.set_threshold(5_000_000)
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
