"""Runs outside programs, each under a supervisor."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.processes.server import Server, run_server, supervised
from ipubuild.core.processes.supervisor import Ending, Setup, prepare, supervise

_UNTRACED = Setup()


class Programs:
    def __init__(self) -> None:
        self._server = Server(__name__, ["-I", "-S"], os.environ, Path("/"))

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
        with suppress(EOFError, ConnectionError), supervised(self._server.control(), locks) as supervisor:
            supervisor.send((setup, words, bytes(folder), variables, bytes(log), umask))
            wait(supervisor)
            reply = supervisor.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Ends those that are running."""
        self._server.close()


def main(control: int) -> None:
    prepare()
    for number in signal.valid_signals() - {signal.SIGPIPE}:  # A program would ignore what the build does.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    run_server(control, _answer)


def _answer(channel: int, locks: list[int]) -> None:
    build = Connection(channel)
    setup, *request = build.recv()
    try:
        reply: Ending | Exception | None = supervise(lambda: _become(*request), channel, setup)
    except (OSError, ValueError) as error:
        reply = error
    for lock in locks:
        os.close(lock)
    build.send(reply)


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
