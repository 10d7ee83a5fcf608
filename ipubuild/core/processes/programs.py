"""Runs outside programs, each under a supervisor."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.processes.server import Server, run_server, supervised
from ipubuild.core.processes.supervisor import Ending, supervise

# A program finds its folder open at this descriptor, so the folder has one name on every run and machine.
# /proc/self/cwd would move with each `cd`, and so break `cd ..` and `$PWD/name` in a shell script.
FOLDER_DESCRIPTOR = 173
FOLDER = f"/proc/self/fd/{FOLDER_DESCRIPTOR}"


class Programs:
    def __init__(self) -> None:
        self._server = Server(__name__, ["-I", "-S"], os.environ, Path("/"))

    def run(
        self,
        arguments: Sequence[str],
        folder: Path,
        environ: Mapping[str, str],
        log: Path,
        umask: int | None = None,
        locks: Sequence[int] = (),
        wait: Callable[[Connection], None] = lambda _: None,
    ) -> Ending:
        """Returns once all its processes have gone. They share `locks`, which stay held until then.

        The program is named by its path. If it cannot be started, that is an OSError or a ValueError.
        If `wait` raises, the processes are ended.
        """
        variables = {os.fsencode(name): os.fsencode(text) for name, text in environ.items()}
        words = list(map(os.fsencode, arguments))
        reply: Ending | Exception = None
        with suppress(EOFError, ConnectionError), supervised(self._server.control(), locks) as supervisor:
            supervisor.send((words, bytes(folder), variables, bytes(log), umask))
            wait(supervisor)
            reply = supervisor.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Ends those that are running."""
        self._server.close()


def main(control: int) -> None:
    run_server(control, _answer)


def _answer(channel: int, locks: list[int]) -> None:
    build = Connection(channel)
    request = build.recv()
    try:
        reply: Ending | Exception = supervise(lambda: _start(*request), channel)
    except (OSError, ValueError) as error:
        reply = error
    for lock in locks:
        os.close(lock)
    build.send(reply)


def _start(
    words: list[bytes], folder: bytes, environ: dict[bytes, bytes], log: bytes, umask: int | None
) -> int:
    os.chdir(folder)
    if umask is not None:
        os.umask(umask)
    files = [
        (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666),
        (os.POSIX_SPAWN_DUP2, 1, 2),
        (os.POSIX_SPAWN_OPEN, FOLDER_DESCRIPTOR, ".", os.O_RDONLY, 0),
    ]
    usual = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    return os.posix_spawn(
        words[0], words, environ, file_actions=files, setpgroup=0, setsigdef=usual, setsigmask=()
    )
