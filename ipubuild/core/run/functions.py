"""Runs Python stages: this is the build's end of the fork server."""

import os
import pickle
import socket
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ipubuild.core.declare.stage import Stage
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.processes.server import Server, open_channel, supervised
from ipubuild.core.processes.supervisor import Setup
from ipubuild.core.run import environment
from ipubuild.core.run.monitor import Monitor
from ipubuild.core.run.protocol import Displaced, Killed, Progress, Request, Result, Room, ending
from ipubuild.core.trace.accesses import BYTECODE, Accesses

Variables = tuple[Mapping[str, str], Sequence[str]]  # The arguments of `variables.lend`.


class Functions:
    """A module is imported ahead, once for many stages, only after a traced run has seen what that reads."""

    def __init__(self, workspace: Workspace, environ: Mapping[str, str], folder: Path) -> None:
        self._workspace, self._environ, self._folder = workspace, environ, folder
        self._servers: dict[Hashable, Server] = {}
        self._templates: dict[Hashable, socket.socket] = {}
        self._imports: dict[Hashable, Accesses] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def run(
        self,
        stage: Stage,
        job: Job,
        room: Room,
        request: Request,
        setup: Setup,
        locks: Sequence[int],
        progress: Progress,
        monitor: Monitor,
    ) -> Result:
        replies: dict[str, Any] = {}
        code, on_import = self._code(stage, job), None
        if stage.trace and (seen := self._imports.get(code)) and _still_holds(seen):
            on_import = seen
        with (
            suppress(EOFError, ConnectionError, pickle.UnpicklingError),
            supervised(
                open_channel(self._template(stage, job, bool(on_import) or not stage.trace), locks)
            ) as worker,
        ):
            worker.send(setup)
            worker.send(request)
            while "exit" not in replies:
                monitor.wait(worker)
                kind, replies[kind] = worker.recv()
                if kind == "progress":
                    progress(*replies[kind])
        if not (ended := replies.get("exit")):
            raise Killed("Its process died, or the build was interrupted.")
        if ended.is_displaced:
            raise Displaced
        room.ended = ended
        if (found := ended.accesses) and on_import:
            found.include(on_import)
        if isinstance(result := replies.get("reply"), Exception):
            raise result
        if ended.code or not isinstance(result, Result):
            raise Killed(f"Its process {ending(ended.code)}.")
        if found and found.on_import and not on_import:
            self._imports.setdefault(code, found.on_import)
        return result

    def environment(self, stage: Stage) -> dict[str, str]:
        return environment.of_function(stage, self._environ, self._folder)

    def variables(self, stage: Stage) -> Variables | None:
        return (self._environ, [*environment.FIXED, *stage.env, *stage.secrets]) if stage.trace else None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for server in self._servers.values():
            server.close()
        with self._lock:
            while self._templates:
                self._templates.popitem()[1].close()

    def _code(self, stage: Stage, job: Job) -> Hashable:
        """Stands for all that an import depends on, as far as that differs between a build's stages."""
        module = str(stage.function).partition(":")[0]
        # Nothing shows whether an untraced import reads an input. Those of ipubuild's own modules do not.
        inputs = job.files if not stage.trace and not stage.is_built_in else ()
        sources = sorted((name, source.digest) for name, source in job.sources.items())
        libraries = sorted(item for item in job.manifest.items() if item[0].startswith("library "))
        return module, _kind_of_server(stage, job), *sources, *libraries, *inputs

    def _template(self, stage: Stage, job: Job, is_ahead: bool) -> socket.socket:
        identity, kind = (self._code(stage, job), is_ahead), _kind_of_server(stage, job)
        with self._lock:
            if self._is_closed:
                raise ConnectionError
            if kind not in self._servers:
                environ = self.environment(stage) | {environment.WITH_NUMPY: "yes" * _has_numpy(stage, job)}
                self._servers[kind] = Server("ipubuild.core.run.forkserver", ["-u"], environ, self._folder)
            if identity not in self._templates:
                template = open_channel(self._servers[kind].control())
                ahead = str(stage.function).partition(":")[0] if is_ahead else ""
                files = {name: (str(source.path), source.digest) for name, source in job.sources.items()}
                settings = (
                    str(self._workspace.root),
                    files,
                    job.code.libraries.owners,
                    stage.trace,
                )
                with Connection(os.dup(template.fileno())) as connection:
                    connection.send((ahead, self.variables(stage), *settings))
                self._templates[identity] = template
            return self._templates[identity]


def _kind_of_server(stage: Stage, job: Job) -> Hashable:
    """Python and numpy read variables as they start, so each set of declared ones has a server."""
    return (
        (job.manifest.get("library numpy"), tuple(stage.env), tuple(stage.secrets)) if stage.trace else None
    )


def _has_numpy(stage: Stage, job: Job) -> bool:
    """No tracer would see that a stage uses a module which its server had imported."""
    return not stage.trace or "library numpy" in job.manifest


def _still_holds(seen: Accesses) -> bool:
    if seen.used_its_place or any("/work/" in path for path in seen.examined - seen.statuses.keys()):
        return False
    return not any(seen.has_changed(path) for path in seen.statuses if BYTECODE not in path)
