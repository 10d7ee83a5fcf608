"""Runs doit so that dodo.py and its ordinary tasks can write only where they are allowed to.

It is run as a script and imports nothing of ipubuild, since a revision may have an ipubuild of its own.
Landlock confines a thread and all that the thread starts. ipubuild's own tasks get threads that are free,
because a stage runs in a folder that cannot be named beforehand.
"""

import ctypes
import json
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

# From linux/landlock.h. The calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _TRUNCATE = 1 << 1, 1 << 2, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # To remove, make or move any kind of entry.
_PR_SET_NO_NEW_PRIVS = 38
_LIBC = ctypes.CDLL(None, use_errno=True)


def is_possible() -> bool:
    """The first version of Landlock forbids every move between folders. Linux 5.19 has the second."""
    return _version() >= 2


def confine(writable: list[str], hidden: str | None, visible: list[str]) -> None:
    """No file in `hidden` can be read either, unless it is writable or `visible`."""
    handled = _WRITE_FILE | _READ_FILE | _CHANGE_FOLDER | (_TRUNCATE if _version() >= 3 else 0)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    readable = [*_all_but(Path(hidden)), *visible] if hidden else ["/"]
    for paths, rights in (writable, handled), (readable, _READ_FILE):
        for path in paths:
            with suppress(OSError):  # It is absent, or is not a kind of file that can have a rule.
                descriptor = os.open(path, os.O_PATH)
                try:
                    _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
                finally:
                    os.close(descriptor)
    _LIBC.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def main() -> None:
    sys.path[0] = str(Path.cwd())  # As with `python -m doit`.
    from doit.__main__ import main as run_doit
    from doit.task import Task  # noqa: TID251

    usual, freely = Task.execute, _free_threads()
    Task.execute = lambda task, stream: (
        usual(task, stream) if type(task) is Task else freely(usual, task, stream)
    )
    confine(**json.loads(Path(sys.argv.pop(1)).read_bytes()))
    run_doit()


def _free_threads() -> Callable[..., Any]:
    """Returns a function that makes a call on a new thread, which no later confinement reaches."""
    (parent := ThreadPoolExecutor(1)).submit(int).result()

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        outcome = Future[Any]()

        def work() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        parent.submit(threading.Thread(target=work, daemon=True).start).result()
        return outcome.result()

    return call


def _all_but(folder: Path) -> Iterator[str]:
    """A rule can only allow, so this gives the neighbours of the folder and of each one above it."""
    for each in (folder, *folder.parents)[:-1]:
        with suppress(OSError):
            yield from (
                str(other) for other in each.parent.iterdir() if other != each and not other.is_symlink()
            )


def _version() -> int:
    with suppress(OSError):
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return 0


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := _LIBC.syscall(*words)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(result)


if __name__ == "__main__":
    main()
