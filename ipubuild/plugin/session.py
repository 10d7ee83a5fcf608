"""One doit command's engine and console."""

import json
import sys
import threading
import time
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Self

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context, Project
from ipubuild.plugin.console import Console
from ipubuild.plugin.invocation import Invocation
from ipubuild.plugin.reporter import Reporter

if TYPE_CHECKING:
    from ipubuild.engine.explain import Forecast

_OUTCOMES = {"ran": "ran", "local": "kept", "remote": "fetched", "failed": "failed"}


class Session:
    def __init__(self, project: Project, invocation: Invocation) -> None:
        self.project = project
        self.invocation = invocation
        self.finished: set[str] = set()  # Names of tasks.
        self.concerns_targets = False
        is_ours = invocation.options.get("reporter") is Reporter
        self.console = Console(lambda: invocation.command.outstream if is_ours else sys.stdout, not is_ours)
        self._engine: Engine | None = None
        self._opening = threading.Lock()
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.console.close()
        if self._engine:
            with self._engine:
                self._engine.stop()
                self._report(self._engine)

    @property
    def engine(self) -> Engine:
        """Opened on first use, so that `doit list` and ordinary tasks leave the store alone."""
        with self._opening:
            if self._engine is None:
                options = self.invocation.options
                jobs, always = max(1, options.get("num_process", 1)), options.get("always", False)
                self._engine = Engine(self.project, jobs=jobs, always=always, listener=self.console)
            return self._engine

    @cached_property
    def forecast(self) -> "Forecast":
        from ipubuild.engine.explain import Forecast

        return Forecast(self.engine)

    def context(self, target: str | None) -> Context:
        return Context(self.engine, self.project, self.invocation.variables, self.console.say, target)

    def _report(self, engine: Engine) -> None:
        report = engine.report()
        if not self.invocation.runs or not (self.concerns_targets or any(report.values())):
            return
        path = engine.root / "build" / "last-run.json"
        aside = path.with_name(".last-run.json")
        try:
            path.parent.mkdir(exist_ok=True)
            with engine.store.lock("last-run"):
                try:
                    aside.write_text(json.dumps(report) + "\n", "utf-8")
                    aside.replace(path)
                finally:
                    aside.unlink(missing_ok=True)
        except OSError as error:
            self.console.warn(f"could not write build/last-run.json: {error}")
        counts = Counter(row["outcome"] for row in report["stages"])
        if counts and not self.invocation.command.outstream.closed:
            parts = ", ".join(
                f"{counts[outcome]} {word}" for outcome, word in _OUTCOMES.items() if counts[outcome]
            )
            self.console.remark(f"Stages: {parts}, in {time.monotonic() - self._started:.2f} s.")
