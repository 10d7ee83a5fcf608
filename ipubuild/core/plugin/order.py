"""Makes each stage wait for the tasks that it is `after`, and for those that write its inputs."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.declare.walk import in_order
from ipubuild.core.plugin.doit_internals import OwnTask, dependencies
from ipubuild.core.plugin.makers import Makers
from ipubuild.core.plugin.session import Session


class Order:
    def __init__(self, session: Session, ordinary: Mapping[str, Any], own: Mapping[str, OwnTask]) -> None:
        self.awaited: defaultdict[Node, list[str]] = defaultdict(list)  # Tasks that are no stages.
        self.built_by: defaultdict[str, list[str]] = defaultdict(list)  # Stages that a task makes itself.
        self._session, self._ordinary, self._own = session, ordinary, own
        self._by_target = {file: task.name for task in ordinary.values() for file in task.targets}
        self._certain: defaultdict[str, list[Stage]] = defaultdict(list)  # The waiters, for each task.
        self._likely: defaultdict[str, list[Stage]] = defaultdict(list)

    def note(self, stage: Stage) -> list[str]:
        """Returns the tasks that a new stage may wait for. They must exist by the next `apply`."""
        found = (self._makers.of(stage) if self._session.invocation.runs else {}) | dict.fromkeys(
            stage.after, True
        )
        for name, is_certain in found.items():
            (self._certain if is_certain else self._likely)[name].append(stage)
        return list(found)

    def apply(self) -> None:
        """A task that writes into a stage's folder of inputs comes second if it needs that stage."""
        for pattern, stages in self._certain.items():
            for name in (
                fnmatch.filter([*self._ordinary, *self._own], pattern) if "*" in pattern else [pattern]
            ):
                self._wait(stages, name)
        for name, stages in self._likely.items():
            needed = self.with_dependencies([name], self.built_by)
            self._wait([stage for stage in stages if stage.name not in needed], name)
        self._certain.clear()
        self._likely.clear()

    def with_dependencies(self, names: Iterable[str], more: Mapping[str, list[str]] = {}) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += [*self._edges(name), *more.get(name, ())]
        return found

    def refuse_cycles(self, names: list[str]) -> None:
        """A wait can close a cycle by way of any task, and on some of those doit would hang."""
        if self.awaited:
            self.in_order(names)

    def in_order(self, names: list[str]) -> list[str]:
        """These tasks, each after those that it is sure to wait for."""
        return list(in_order(names, partial(self._edges, is_sure=True), str))

    @cached_property
    def _makers(self) -> Makers:
        return Makers(self._session.project, self._session.imports)

    def _wait(self, stages: list[Stage], name: str) -> None:
        for stage in stages:
            self._session.project.waits_for_tasks |= name in self._ordinary
            self.awaited[stage].append(name)
            self._own[stage.name].task_dep.append(name)

    def _edges(self, name: str, is_sure: bool = False) -> list[str]:
        """A task that is up to date does not wait for its setup."""
        if not (task := self._own.get(name) or self._ordinary.get(name)):
            return []
        return [
            *(task.task_dep if is_sure else dependencies(task)),
            *filter(None, map(self._by_target.get, task.file_dep)),
        ]
