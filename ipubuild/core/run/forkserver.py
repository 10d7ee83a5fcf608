"""The processes that run Python stages. Each stage gets a fresh one, for the price of a fork.

server (has imported cattrs, and numpy if it is installed)
  template, one for each body of code (has imported that code, if its forks cannot tell)
    supervisor, one for each run (says how the worker ended, once all its processes have gone)
      worker
"""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ipubuild.core.processes import descendants
from ipubuild.core.processes.server import fork, run_server, serve
from ipubuild.core.processes.supervisor import supervise
from ipubuild.core.run import environment
from ipubuild.core.run.guard import Guard

PRELOADED = ("attrs", "blake3", "cattrs", "cattrs.gen", "numpy", "numpy.typing", "zstandard")
KERNEL_FILES = [Path("/dev"), Path("/proc"), Path("/sys")]


def main(control: int) -> None:
    for name in PRELOADED:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    environment.vary_environment()
    run_server(control, _template)


def _template(control: int, _: list[int]) -> None:
    with Connection(os.dup(control)) as build:
        module, *settings = build.recv()
    guard = Guard(*settings)
    work = partial(importlib.import_module("ipubuild.core.run.worker").work, guard)
    guard.start()

    def serve_imported() -> None:
        if not _import_ahead(module, guard):
            descendants.send(signal.SIGTERM)
            descendants.kill_after(descendants.GRACE)
            sys.exit(1)
        serve(control, partial(_supervise, work))

    if os.waitpid(fork(serve_imported), 0)[1]:
        serve(control, partial(_supervise, work))  # Each worker imports the code for itself.


def _import_ahead(module: str, guard: Guard) -> bool:
    """Whether a fork of this process is now as good as a process that imports the module afresh.

    It is not if the import read a file, which may change between stages, or started a thread or a process,
    which a fork lacks. If it failed, a worker will meet the same fault, and report it.
    """
    descendants.adopt_orphans()
    guard.watch([Path("/")], KERNEL_FILES)
    threads = _threads()
    try:
        importlib.import_module(module)
    except BaseException:
        return False
    return not guard.has_looked() and _threads() <= threads and descendants.have_ended()


def _threads() -> int:
    """Only Linux counts those of compiled code too."""
    with suppress(OSError):
        return len(list(Path("/proc/self/task").iterdir()))
    return threading.active_count()


def _supervise(work: Callable[[Any, Connection], None], channel: int, locks: list[int]) -> None:
    build = Connection(channel)
    request = build.recv_bytes()
    ending = supervise(partial(fork, partial(work, request, build)), channel)
    for lock in locks:
        os.close(lock)
    build.send(("exit", ending))
