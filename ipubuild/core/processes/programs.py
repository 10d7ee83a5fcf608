"""Runs outside programs, each under a supervisor.

Forking one costs more than a small command does. So it stays for another, whose channel comes over the last.
"""

import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.processes.descendants import have_ended
from ipubuild.core.processes.server import Server, next_channel, open_channel, run_server, supervised
from ipubuild.core.processes.supervisor import Ending, Setup, prepare, supervise

_UNTRACED = Setup()
_MOST_RUNS = 100  # For one supervisor. Under an old kernel, each leaves it a tracer's thread that never ends.


class Programs:
    def __init__(self) -> None:
        self._server = Server(__name__, ["-I", "-S"], os.environ, Path("/"))
        self._idle: list[socket.socket] = []  # The last channel of each supervisor that is waiting.

    def start(self) -> None:
        """Starts the server ahead of its first use."""
        self._server.control()

    def run(
        self,
        arguments: Sequence[str],
        folder: Path,
        environ: Mapping[str, str],
        log: Path,
        umask: int | None = None,
        locks: Sequence[int] = (),
        wait: Callable[[Connection], None] = lambda _: None,
        setup: Setup = _UNTRACED,
    ) -> Ending | None:
        """Returns once all its processes have gone. They share `locks`, which stay held until then.

        The program is named by its path. If it cannot be started, that is an OSError or a ValueError.
        If `wait` raises, the processes are ended.
        """
        variables = {os.fsencode(name): os.fsencode(text) for name, text in environ.items()}
        words = list(map(os.fsencode, arguments))
        reply: Ending | Exception | None = None
        with suppress(EOFError, ConnectionError), supervised(self._channel(locks, setup)) as supervisor:
            supervisor.send((setup, words, bytes(folder), variables, bytes(log), umask))
            wait(supervisor)
            reply, stays = supervisor.recv()
            self._idle += [socket.socket(fileno=os.dup(supervisor.fileno()))] if stays else []
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Ends those that are running."""
        self._server.close()
        while self._idle:
            self._idle.pop().close()

    def _channel(self, locks: Sequence[int], setup: Setup) -> socket.socket:
        if not setup.all_mounts():  # Those need a process that has no threads yet.
            with suppress(IndexError, ConnectionError), self._idle.pop() as last:
                return open_channel(last, locks)
        return open_channel(self._server.control(), locks)


def main(control: int) -> None:
    prepare()
    for number in signal.valid_signals() - {signal.SIGPIPE}:  # A program would ignore what the build does.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    run_server(control, _answer)


def _answer(channel: int, locks: list[int]) -> None:
    for left in reversed(range(_MOST_RUNS)):
        with Connection(channel) as build:
            setup, *request = build.recv()
            try:
                reply: Ending | Exception | None = supervise(partial(_become, *request), channel, setup)
            except (OSError, ValueError) as error:
                reply = error
            for lock in locks:
                os.close(lock)
            stays = left > 0 and isinstance(reply, Ending) and not setup.all_mounts() and have_ended()
            build.send((reply, stays))
            if not stays:
                return
            with socket.socket(fileno=os.dup(channel)) as control:
                if not (received := next_channel(control)):
                    return
        channel, *locks = received


def _become(
    words: list[bytes], folder: bytes, environ: dict[bytes, bytes], log: bytes, umask: int | None
) -> None:
    os.chdir(folder)
    if umask is not None:
        os.umask(umask)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), 1)
    os.dup2(1, 2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(words[0], words, environ)
