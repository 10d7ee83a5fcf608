"""Runs Python stages: this is the build's end of the fork server."""

import dataclasses
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ipubuild.engine.content import SourceFile
from ipubuild.engine.run.protocol import Killed, Progress, Request, Result, ending, rss_bytes

START = """import sys
sys.path[:] = sys.argv[2:]
from ipubuild.engine.run.forkserver import main
main(int(sys.argv[1]))"""


class Functions:
    def __init__(self, root: Path, environ: Mapping[str, str], folder: Path) -> None:
        self._root = root
        self._environ = environ
        self._folder = folder
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._templates: dict[tuple[str, ...], socket.socket] = {}

    def run(self, request: Request, sources: dict[str, SourceFile], progress: Progress) -> Result:
        replies: dict[str, Any] = {}
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._connect(request, sources) as worker:
            worker.send(pickle.dumps(request))
            while "exit" not in replies:
                kind, *content = worker.recv()
                replies[kind] = content
                if kind == "progress":
                    progress(*content)
        if "exit" not in replies:
            self.close()  # The next stage starts afresh.
            raise Killed("Its process died, perhaps killed for memory or while importing its code.")
        (code, peak), (result,) = replies["exit"], replies.get("reply", [None])
        if isinstance(result, Exception):
            raise result
        if code or not isinstance(result, Result):
            raise Killed(f"Its process {ending(code)}.")
        return dataclasses.replace(result, peak_rss=rss_bytes(peak))

    def close(self) -> None:
        with self._lock:
            while self._templates:
                self._templates.popitem()[1].close()
            if self._server:
                process, control = self._server
                self._server = None
                control.close()
                process.kill()  # It holds nothing, and an orderly exit of Python takes a while.
                process.wait()

    def _connect(self, request: Request, sources: dict[str, SourceFile]) -> Connection:
        module = request.function.partition(":")[0]
        identity = (module, *sorted(sources))
        with self._lock:
            if identity not in self._templates:
                self._server = self._server or self._start()
                template = _open_channel(self._server[1])
                files = {name: (str(source.path), source.digest) for name, source in sources.items()}
                with Connection(os.dup(template.fileno())) as connection:
                    connection.send((str(self._root), module, files))
                self._templates[identity] = template
            return Connection(_open_channel(self._templates[identity]).detach())

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        paths = [str(Path(path).absolute()) for path in sys.path]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", START, str(theirs.fileno()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=self._folder,
                env={**self._environ, "PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the build, whose exit then ends the rest.
            )
        return process, ours


def _open_channel(control: socket.socket) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [b"."], [theirs.fileno()])
    return ours
