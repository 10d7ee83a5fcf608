"""One doit command's engine and console."""

import json
import os
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipubuild.core import observed
from ipubuild.core.declare.project import Project
from ipubuild.core.engine import unshared
from ipubuild.core.engine.build import Engine
from ipubuild.core.engine.standing import Saved, Standing
from ipubuild.core.errors import BuildError
from ipubuild.core.events import failed_row
from ipubuild.core.files import write_atomically
from ipubuild.core.plugin.console import Console
from ipubuild.core.plugin.doit_internals import Invocation
from ipubuild.core.plugin.reporter import Reporter
from ipubuild.core.plugin.snapshot import LAST_RUN
from ipubuild.core.tasks.catalog import THROWAWAY, WATCH_REPORT
from ipubuild.core.tasks.context import Context, opened

if TYPE_CHECKING:
    from ipubuild.core.engine.explain import Forecast

_OUTCOMES = {"ran": "ran", "local": "kept", "remote": "fetched", "failed": "failed"}


class Session:
    def __init__(self, project: Project, invocation: Invocation, unedited: Saved) -> None:
        """`unedited` has the stages that a snapshot vouches for."""
        self._unedited = unedited
        self.project = project
        self.invocation = invocation
        self.concerns_targets = False
        self.consults_team = False  # From its first stage on, as a task's stages are settled before it runs.
        self.from_empty = False  # Likewise.
        self.scheduler: str | None = None  # Of the cluster on which shared commands run.
        self.failed_families: dict[str, str] = {}  # The reason for each, by its name.
        self.failed_tasks: dict[str, str] = {}  # Likewise.
        self.only_reports = False  # Whether `report:T` is all that the command asks for.
        self.only_delivers = False  # Likewise for `build:T`.
        self.only_asks = False  # Likewise for `explain:T` and `log:T`.
        is_ours = invocation.reporter is Reporter
        self.console = Console(
            lambda: invocation.stream() if is_ours else sys.stdout, not is_ours, invocation.verbosity == 2
        )
        self._context: Context | None = None
        self._is_ready = self._is_closed = False
        self._watcher = os.environ.pop(WATCH_REPORT, None)
        self._is_throwaway = bool(os.environ.pop(THROWAWAY, None))
        self._opening = threading.Lock()
        self._closing = ExitStack()
        self._started = time.monotonic()

    @property
    def engine(self) -> Engine:
        return self._open().engine

    @property
    def withdrawals(self) -> int:
        return self._context.engine.withdrawals() if self._context else 0

    @cached_property
    def standing(self) -> Standing:
        return (
            self._open(is_early=True).engine.take_as_read(self._unedited) if self._unedited else Standing({})
        )

    @cached_property
    def forecast(self) -> "Forecast":
        return self.engine.forecast()

    def context(self, target: str | None) -> Context:
        invocation = self.invocation
        return replace(
            self._open(), variables=invocation.variables, target_name=target, doit=invocation.again()
        )

    def task_ended(self, name: str, has_changed_files: bool, failure: str | None) -> None:
        if failure is not None:
            self.failed_tasks[name] = failure
        self.project.has_run_tasks |= has_changed_files
        with self._opening:
            if self._context and has_changed_files:
                self._context.engine.workspace.look_afresh()

    def imports(self, module: str) -> set[str]:
        """Returns the names of the modules that a stage's module may import, and its own."""
        with suppress(BuildError, OSError):  # It may not have been generated yet.
            return self._open(is_early=True).engine.workspace.code.closure(module).names
        return {module, module.partition(".")[0]}

    def next_no_op(self) -> Saved | None:
        """Returns the stages that the same command would now keep, provided that it would do nothing."""
        if not self._context or self._is_throwaway or observed.notes() is None:
            return None
        return self.engine.as_saved() if self.concerns_targets and self.engine.is_all_kept() else None

    def close(self) -> None:
        self._is_closed = True
        self.console.close()
        with self._closing:
            if self._context:
                self._report(self._context.finish(), self._context)
            if self._watcher:
                from ipubuild.core.tasks import watch

                files = [file for task in self.invocation.tasks().values() for file in task.file_dep]
                watch.report(self._open(), Path(self._watcher), files, bool(self._unedited))

    def _say(self, text: str) -> None:
        """After Ctrl-C, a task's thread goes on for a moment, and finds that all it needs has gone."""
        if not self._is_closed:
            self.console.say(text)

    def _open(self, is_early: bool = False) -> Context:
        """On first use, so that `doit list` and ordinary tasks leave the store alone.

        It `is_early` while the tasks are being selected, which decides on the cluster and the team.
        """
        with self._opening:
            if not self._context:
                opening = opened(self.project, self.console, self.invocation.jobs, self.invocation.always)
                self._context = replace(self._closing.enter_context(opening), say=self._say)
            if not is_early and not self._is_ready:
                self._is_ready = True
                workspace = self._context.engine.workspace
                workspace.hasher.first_found.clear()  # No key has what was read to put the tasks in order.
                workspace.is_throwaway = self._is_throwaway
                workspace.from_empty = self.from_empty or workspace.is_throwaway
                if self.scheduler is not None:
                    from ipubuild.core.tasks.cluster.commands import Cluster

                    self._context.engine.cluster = Cluster(self.scheduler, self.console)
                if self.consults_team:
                    self._context.engine.consult_team()
            return self._context

    def _report(self, report: dict[str, Any], context: Context) -> None:
        report["stages"] += [failed_row(name, why) for name, why in self.failed_families.items()]
        if not self.invocation.runs or self.only_asks or not (self.concerns_targets or any(report.values())):
            return
        # A report stands for the last build only if it had something to build.
        file, rows = self.project.root / LAST_RUN, report["stages"]
        has_built = any(row["outcome"] in ("ran", "remote") and "passed" not in row for row in rows)
        try:
            if has_built or not self.only_reports or not file.exists():
                write_atomically(file, json.dumps(report) + "\n", durable=False)
        except BuildError as error:
            self.console.warn(str(error))
        counts = Counter(row["outcome"] for row in report["stages"])
        if counts and not self.invocation.stream().closed:
            made = [done for done in context.engine.results().values() if done.outcome == "ran"]
            if notice := unshared.notice(made, context.cache):
                self.console.remark(notice)
            parts = [f"{counts[outcome]} {word}" for outcome, word in _OUTCOMES.items() if counts[outcome]]
            self.console.remark(f"Stages: {', '.join(parts)}, in {time.monotonic() - self._started:.2f} s.")
