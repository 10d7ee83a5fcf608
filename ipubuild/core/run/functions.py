"""Runs Python stages: this is the build's end of the fork server."""

import dataclasses
import os
import pickle
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ipubuild.core.key.content import SourceFile
from ipubuild.core.key.resolver import Workspace
from ipubuild.core.processes.server import Server, open_channel, supervised
from ipubuild.core.run.monitor import Monitor
from ipubuild.core.run.protocol import Killed, Progress, Request, Result, ending


class Functions:
    def __init__(self, workspace: Workspace, environ: Mapping[str, str], folder: Path) -> None:
        self._workspace = workspace
        self._server = Server("ipubuild.core.run.forkserver", ["-u"], environ, folder)
        self._templates: dict[tuple[str, ...], socket.socket] = {}
        self._lock = threading.Lock()

    def run(
        self,
        request: Request,
        sources: dict[str, SourceFile],
        locks: Sequence[int],
        progress: Progress,
        monitor: Monitor,
    ) -> Result:
        replies: dict[str, Any] = {}
        module = request.function.partition(":")[0]
        with (
            suppress(EOFError, ConnectionError, pickle.UnpicklingError),
            supervised(self._template(module, sources), locks) as worker,
        ):
            worker.send(request)
            while "exit" not in replies:
                monitor.wait(worker)
                kind, replies[kind] = worker.recv()
                if kind == "progress":
                    progress(*replies[kind])
        if not replies.get("exit"):
            raise Killed("Its process died, or the build was interrupted.")
        (code, peak), result = replies["exit"], replies.get("reply")
        if isinstance(result, Exception):
            raise result
        if code or not isinstance(result, Result):
            raise Killed(f"Its process {ending(code)}.")
        return dataclasses.replace(result, peak_rss=peak)

    def close(self) -> None:
        self._server.close()
        with self._lock:
            while self._templates:
                self._templates.popitem()[1].close()

    def _template(self, module: str, sources: dict[str, SourceFile]) -> socket.socket:
        identity = (module, *sorted(sources))
        with self._lock:
            if identity not in self._templates:
                template = open_channel(self._server.control())
                files = {name: (str(source.path), source.digest) for name, source in sources.items()}
                owners = self._workspace.code.libraries.owners
                with Connection(os.dup(template.fileno())) as connection:
                    connection.send((module, str(self._workspace.root), files, owners))
                self._templates[identity] = template
            return self._templates[identity]
