"""A doit task whose work and status are plain callables."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from doit.action import BaseAction
from doit.exceptions import TaskError, TaskFailed
from doit.task import Task

from ipubuild.errors import BuildError


class OwnTask(Task):  # type: ignore[misc]
    """`why` gives the reason to do the work, or "" if there is none. `work` may return what it printed."""

    def __init__(
        self,
        name: str,
        work: Callable[[], str | None] | None = None,
        why: Callable[[], str] | None = None,
        needs: Sequence[str] = (),
        tidy: Callable[[TextIO, bool], None] | None = None,
        **settings: Any,
    ) -> None:
        actions = [_Work(work)] if work else None
        super().__init__(name, actions, task_dep=list(needs), **settings)
        self.uptodate: list[Any] = [(_Status(why), [], {})] if why else []
        self._tidy = tidy

    def clean(self, outstream: TextIO, dryrun: bool) -> None:
        if self._tidy:
            self._tidy(outstream, dryrun)


class _Work(BaseAction):  # type: ignore[misc]
    """doit's PythonAction would swap sys.stdout, which all threads share."""

    def __init__(self, work: Callable[[], str | None]) -> None:
        self._work = work
        self.out = self.err = self.result = None
        self.values: dict[str, Any] = {}

    def execute(self, out: object = None, err: object = None) -> Any:
        try:
            self.out = self._work()  # type: ignore[assignment]
        except BuildError as error:
            return TaskFailed(str(error))
        except (Exception, SystemExit):  # doit would take sys.exit(0) for the success of the whole run.
            return TaskError(traceback.format_exc())
        return None


class _Status:
    __signature__ = inspect.Signature()  # doit asks each one, and working it out is slow.

    def __init__(self, why: Callable[[], str]) -> None:
        self._why = why
        self._reason = ""

    def __call__(self) -> bool:
        try:
            self._reason = self._why()
        except (BuildError, OSError) as error:  # The work will meet it again, and report it.
            self._reason = str(error)
        return not self._reason

    def __str__(self) -> str:
        """`doit info` prints it."""
        return self._reason
