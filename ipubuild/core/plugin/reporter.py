"""doit's console reporter, less the lines for tasks that speak for themselves."""

from typing import Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from ipubuild.core.output import print_error
from ipubuild.core.plugin.doit_internals import OwnTask


class Reporter(ConsoleReporter):  # type: ignore[misc]
    desc = "console output, with the progress of stages"

    def execute_task(self, task: Any) -> None:
        if not isinstance(task, OwnTask):
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if not isinstance(task, OwnTask):
            super().skip_uptodate(task)

    def add_failure(self, task: Any, fail: Any) -> None:
        if not isinstance(task, OwnTask):
            super().add_failure(task, fail)
        elif not isinstance(fail, UnmetDependency):
            print_error(fail.message)
