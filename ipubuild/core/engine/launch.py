"""Has a stage run, here or on a cluster, once it may, and again as often as its `retries` allow."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.engine.capacity import Capacity
from ipubuild.core.engine.lookup import Lookup
from ipubuild.core.engine.remote_execution import Cluster, Dispatcher, RunFailed
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Done, Listener
from ipubuild.core.key.resolver import Job
from ipubuild.core.run.locks import Locks
from ipubuild.core.run.protocol import Displaced, Inconclusive
from ipubuild.core.run.runner import Runner, is_traced
from ipubuild.core.scheduler import stepping_aside

PAUSE = 1.0  # Seconds between tries.


class Launcher:
    def __init__(
        self, lookup: Lookup, listener: Listener, locks: Locks, jobs: int, cluster: Cluster | None
    ) -> None:
        cache, workspace = lookup.cache, lookup.workspace
        self._project, self._listener, self._locks = workspace.project, listener, locks
        self._runner = Runner(cache, workspace, listener)
        self._dispatcher = Dispatcher(cluster, cache, workspace) if cluster else None
        self._capacity = Capacity(jobs)
        self._closed = threading.Event()

    def expect(self, stage: Stage) -> None:
        if not self._dispatcher:
            self._runner.expect(stage)

    def run(self, stage: Stage, job: Job, reason: str, lost: bool) -> Done:
        if self._dispatcher and isinstance(stage.function, Command):
            if not (why := self._dispatcher.why_not(stage, job)):
                with stepping_aside():
                    run = partial(self._dispatcher.run, stage, job, reason, lost)
                    return self._shown(stage, reason, run, RunFailed)
            if stage.exclusive:
                self._listener.warn(
                    f"{stage.name} runs here, and not on the worker that has {stage.exclusive}, as {why}."
                )
        for tried in range(1, stage.retries + 1):
            try:
                return self._here(stage, job, reason)
            except BuildError as error:
                if not isinstance(error, Inconclusive) and not stage.is_verdict:
                    raise
                if self._closed.wait(PAUSE):
                    raise
                reason = f"try {tried + 1} of {stage.retries + 1}. {str(error).splitlines()[0]}"
        return self._here(stage, job, reason)

    def debug(self, stage: Stage, job: Job, profile: Path | None) -> None:
        with (
            self._runner.reserved(stage, job, self._locks, may_mount=True) as reservation,
            self._listener.foreground(),
        ):
            self._runner.debug(stage, job, profile, reservation)

    def close(self) -> None:
        self._closed.set()
        self._runner.close()
        if self._dispatcher:
            self._dispatcher.close()

    def _here(self, stage: Stage, job: Job, reason: str) -> Done:
        """Only the tracer can stop a stage before it shows a server the wrong folder."""
        if is_traced(stage) or not isinstance(stage.function, Command):
            with suppress(Displaced):
                return self._placed(stage, job, reason, may_mount=True)
        return self._placed(stage, job, reason, may_mount=False)

    def _placed(self, stage: Stage, job: Job, reason: str, may_mount: bool) -> Done:
        reserved = self._runner.reserved(stage, job, self._locks, may_mount)
        with reserved as reservation, self._capacity.share(stage):
            run = partial(self._runner.run, stage, job, reason, reservation)
            return self._shown(stage, reason, run, BuildError)

    def _shown(self, stage: Stage, reason: str, run: Callable[[], Done], own: type[BuildError]) -> Done:
        """Tells the listener of a run. An error that is the stage's `own` gains its time, and advice."""
        done, started = None, time.monotonic()
        self._listener.started(stage, reason)
        try:
            return (done := run())
        except own as error:
            error.seconds = round(time.monotonic() - started, 3)
            if stage.pool != "candidate" and not self._closed.is_set():
                error.args = (f"{error}\n{self._project.how_to_debug(stage)}".rstrip(),)
            raise
        finally:
            self._listener.finished(stage, done)
