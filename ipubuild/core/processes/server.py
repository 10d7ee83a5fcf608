"""A server process, which forks a handler for each channel that the build opens to it.

It has a session of its own, so Ctrl-C is for the build. It ends, with all that it started, once the build
closes it or dies.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.processes import descendants

PATIENCE = descendants.GRACE + 1  # Seconds that a supervisor has to end its child's processes.
MOST_DESCRIPTORS = 8
START = """import sys
sys.path[:] = sys.argv[1:]
from {} import main
main({!r})"""

Handler = Callable[[int, list[int]], None]  # It is given the channel, and the locks that came with it.


class Server:
    """The build's end. The process starts on first use, and calls `main` in `module`."""

    def __init__(self, module: str, flags: Sequence[str], environ: Mapping[str, str], folder: Path) -> None:
        self._module, self._flags = module, flags
        self._environ, self._folder = environ, folder
        self._control, self._theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def control(self) -> socket.socket:
        """The socket over which channels are opened."""
        with self._lock:
            if self._theirs.fileno() >= 0:
                self._process = subprocess.Popen(
                    python_command(self._module, self._flags, self._theirs.fileno()),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    cwd=self._folder,
                    env=self._environ,
                    pass_fds=[self._theirs.fileno()],
                    start_new_session=True,
                )
                self._theirs.close()
        return self._control

    def close(self) -> None:
        """Returns once its processes have all gone."""
        with self._lock:
            self._theirs.close()
            with self._control, suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            if self._process:
                self._process.wait()


def python_command(module: str, flags: Sequence[str], argument: int | str) -> list[str]:
    """It calls `main(argument)` in `module`, in a new Python that has this one's path."""
    paths = [*(Path(path).absolute() for path in sys.path), Path(__file__).parents[3]]
    return [sys.executable, *flags, "-c", START.format(module, argument), *map(str, paths)]


def open_channel(control: socket.socket, locks: Sequence[int] = ()) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [b"."], [theirs.fileno(), *locks])
    return ours


def next_channel(control: socket.socket) -> list[int]:
    """Returns the descriptors of a channel and of its locks, or none once the build has hung up."""
    if received := socket.recv_fds(control, 1, MOST_DESCRIPTORS)[1]:
        os.set_inheritable(received[0], False)
    return received


@contextmanager
def supervised(channel: socket.socket) -> Iterator[Connection]:
    """Talks to a supervisor. On an error, such as Ctrl-C, it waits for that to end its processes."""
    with channel, Connection(os.dup(channel.fileno())) as connection:
        try:
            yield connection
        except BaseException:
            with suppress(OSError):
                channel.shutdown(socket.SHUT_WR)
                channel.settimeout(PATIENCE)
                while channel.recv(1 << 16):
                    pass
            raise


def run_server(control: int, handle: Handler) -> None:
    """The whole life of the server's process."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    descendants.adopt_orphans()
    serve(control, handle)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)  # Its handlers, each of which ends its own processes.
    descendants.kill_after(PATIENCE)
    os._exit(0)  # An orderly exit of Python takes a while.


def serve(descriptor: int, handle: Handler) -> None:
    """Returns when the build hangs up."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Or each child's collector would walk, and so copy, all that it inherits.
    control = socket.socket(fileno=descriptor)
    while received := next_channel(control):

        def answer(received: list[int] = received) -> None:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            handle(received[0], received[1:])

        fork(answer)
        for each in received:
            os.close(each)


def fork(work: Callable[[], object]) -> int:
    """Calls `work` in a new process, which exits with 0 if that returns."""
    with warnings.catch_warnings(action="ignore"):  # Of BLAS's idle threads, which survive a fork well.
        pid = os.fork()
    if pid == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid
