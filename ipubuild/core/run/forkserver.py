"""The processes that run Python stages. Each stage gets a fresh one, for the price of a fork.

server, one for each environment (has imported the worker, cattrs, and numpy unless the stages' keys lack it)
  template, one for each body of code (may have imported that code)
    supervisor, one for each run (traces the worker, and says how it ended once all its processes have gone)
      worker
"""

import ctypes
import importlib
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ipubuild.core.processes import descendants, supervisor
from ipubuild.core.processes.server import fork, run_server, serve
from ipubuild.core.run import environment
from ipubuild.core.run.imports import Imports, preload

PRELOADED = ("attrs", "blake3", "cattrs", "cattrs.gen", "zstandard")
NUMPY = ("numpy", "numpy.typing")
WORKER = "ipubuild.core.run.worker"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def main(control: int) -> None:
    _reuse_freed_memory()
    for name in (*PRELOADED, *(NUMPY if os.environ.pop(environment.WITH_NUMPY, "") else ())):
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    preload(WORKER)
    environment.vary_environment()
    supervisor.prepare()
    run_server(control, _template)


def _reuse_freed_memory() -> None:
    """Starts glibc at the limits that it works up to. Below them, each large array faults in new pages."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _template(control: int, _: list[int]) -> None:
    with Connection(os.dup(control)) as build:
        ahead, variables, *settings = build.recv()
    imports = Imports(*settings)
    worker = importlib.import_module(WORKER)
    answer = partial(_supervise, partial(worker.work, imports))
    imports.start()
    if variables:
        worker.variables.lend(*variables)
        # For the function's children.
        os.environ.update(environment.variation(os.environ.copy())["commands"])

    def serve_imported() -> None:
        if not _import_ahead(ahead):
            descendants.send(signal.SIGTERM)
            descendants.kill_after(descendants.GRACE)
            sys.exit(1)
        serve(control, answer)

    if not ahead or os.waitpid(fork(serve_imported), 0)[1]:
        serve(control, answer)  # Each worker imports the code for itself.


def _import_ahead(module: str) -> bool:
    """Says whether a fork of this process is now as good as a process that imports the module afresh.

    It is not if the import left what a fork lacks or shares, or used a folder, which each stage has its own
    of. If the import failed, a worker will meet the same fault, and report it.
    """
    descendants.adopt_orphans()
    os.chdir(tempfile.mkdtemp(dir="."))
    tempfile.tempdir = None
    before, asked, getcwd = _state(), list[None](), os.getcwd
    os.getcwd = lambda: asked.append(None) or getcwd()  # type: ignore[func-returns-value]
    try:
        importlib.import_module(module)
    except BaseException:
        return False
    finally:
        os.getcwd = getcwd
    os.register_at_fork(after_in_child=partial(random.setstate, random.getstate()))  # A fork would reseed it.
    return not asked and _state() == before and descendants.have_ended()


def _state() -> tuple[object, ...]:
    os.umask(umask := os.umask(0))
    folder = Path().stat()
    return _threads(), os.listdir("/dev/fd"), umask, folder.st_ino, os.listdir(), tempfile.tempdir  # noqa: PTH208


def _threads() -> int:
    """Only Linux counts those of compiled code too."""
    with suppress(OSError):
        return len(list(Path("/proc/self/task").iterdir()))
    return threading.active_count()


def _supervise(work: Callable[[Any, Connection], None], channel: int, locks: list[int]) -> None:
    build = Connection(channel)
    setup, request = build.recv(), build.recv_bytes()
    ending = supervisor.supervise(partial(work, request, build), channel, setup)
    for lock in locks:
        os.close(lock)
    build.send(("exit", ending))
