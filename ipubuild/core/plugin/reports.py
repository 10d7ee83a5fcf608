"""doit stops at a failure, which is when a report is needed most. This sees that the pages are written."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace

from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.plugin.session import Session


class Reports:
    def __init__(self, session: Session, owners: Mapping[str, Target]) -> None:
        """`owners` has the target of each task that belongs to one, unless its rule is broken."""
        self.targets: dict[str, str] = {}  # For each `report:T`, its T.
        self.owed: dict[str, str] = {}  # Those that the command asks for, and that have not started.
        self._session, self._owners = session, owners

    def expect(self, tasks: Container[str]) -> None:
        """Their old pages go at once, so that none is left to pass for this build's if it is killed."""
        self.owed = {task: target for task, target in self.targets.items() if task in tasks}
        for task in self.owed.keys() & self._owners.keys():  # A broken rule's page is known by its old file.
            from ipubuild.core.tasks.report.names import page_of

            file, _ = page_of(self._session.project, self.owed[task], self._session.invocation.variables)
            with suppress(OSError):  # If it is no mere absence, writing the page will say so.
                file.unlink()

    def write_owed(self) -> None:
        for target in self.owed.values():
            self.write(target)

    def write(self, target: str) -> None:
        """The page also has the tasks that failed, unless they are another target's."""
        from ipubuild.core.tasks.report import page

        session = self._session
        others = {task for task, owner in self._owners.items() if owner.name != target}
        failed = {task: message for task, message in session.failed_tasks.items() if task not in others}
        try:
            page.after_failure(replace(session.context(target), say=session.console.remark), failed)
        except BuildError as error:
            session.console.warn(str(error))
