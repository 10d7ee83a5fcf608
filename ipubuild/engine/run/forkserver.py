"""The processes that run Python stages. Each stage gets a fresh one, for the price of a fork.

    server (has imported numpy and cattrs)
      template, one for each body of code (has imported that code, from the sources that were keyed)
        supervisor, one for each run (says how the worker ended; kills it if the build goes away)
          worker

Each level is handed a socket by the build, and exits when the build's end of its own socket closes.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from ipubuild.engine import environment
from ipubuild.engine.run.guard import Guard

PRELOADED = ("attrs", "blake3", "cattrs", "cattrs.gen", "numpy", "numpy.typing", "zstandard")


def main(descriptor: int) -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    environment.vary_environment()
    _serve(descriptor, _template)


def _serve(descriptor: int, handle: Callable[[int], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Or each child's collector would walk, and so copy, all that it inherits.
    control = socket.socket(fileno=descriptor)
    while received := socket.recv_fds(control, 1, 1)[1]:
        if _fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.set_inheritable(received[0], False)
                handle(received[0])
            finally:
                os._exit(0)
        os.close(received[0])


def _fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Of BLAS's idle threads, which survive a fork well.
        return os.fork()


def _template(descriptor: int) -> None:
    with Connection(os.dup(descriptor)) as connection:
        root, module, sources = connection.recv()
    guard = Guard(root, sources)
    worker = importlib.import_module("ipubuild.engine.run.worker")
    guard.watch()
    with suppress(BaseException):  # The worker will meet the same fault, and report it.
        importlib.import_module(module)
    _serve(descriptor, partial(_supervise, partial(worker.work, guard)))


def _supervise(work: Callable[[Any, Connection], None], descriptor: int) -> None:
    connection = Connection(descriptor)
    request = connection.recv()
    if (pid := _fork()) == 0:
        os.setpgid(0, 0)
        work(request, connection)
        sys.stdout.flush()
        sys.stderr.flush()
        return

    def kill_group() -> None:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def kill_when_abandoned() -> None:
        connection.poll(None)
        kill_group()

    with suppress(OSError):
        os.setpgid(pid, pid)
    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    _, status, usage = os.wait4(pid, 0)
    kill_group()
    connection.send(("exit", os.waitstatus_to_exitcode(status), usage.ru_maxrss))
