"""Compares each stage with its past in this checkout: why it must run, and how it came by its result."""

import time
from collections.abc import Iterable

from ipubuild.engine.declare.stage import Family, Node, Stage
from ipubuild.engine.events import Done
from ipubuild.engine.history import ARRIVALS, FORGOTTEN, KEYS, History
from ipubuild.engine.key.resolver import Job
from ipubuild.engine.reasons import differences
from ipubuild.store.records import Records


class Journal:
    def __init__(self, history: History, records: Records, always: bool) -> None:
        self._history = history
        self._records = records
        self._always = always
        self._began = time.time()

    def forget(self, nodes: Iterable[Node]) -> None:
        """Makes these run when they are next needed in this checkout, whatever the store holds."""
        for node in nodes:
            self._history.set(FORGOTTEN, node.name, True)

    def hand_down(self, family: Family, members: Iterable[Stage]) -> None:
        """A family may be forgotten before its members are known."""
        if self._history.get(FORGOTTEN, family.name):
            self.forget(members)
            self._history.set(FORGOTTEN, family.name, None)

    def forced(self, stage: Stage) -> str:
        """Why the stage must run whatever the store holds, if it must."""
        if self._always:
            return "asked for with -a"
        return "forgotten" if self._history.get(FORGOTTEN, stage.name) else ""

    def why_missed(self, stage: Stage, job: Job) -> str:
        last = self._history.get(KEYS, stage.name)
        if last is None:
            return "not built here before"
        if last == job.key:
            return "its record was evicted or damaged"
        if record := self._records.find(last, stage.pool):
            return differences(record.manifest, job.manifest)
        return "it changed, and its last record has gone"

    def why_kept(self, stage: Stage, job: Job) -> str:
        return "unchanged" if self._history.get(KEYS, stage.name) == job.key else "already in the store"

    def note(self, done: Done) -> None:
        history, name = self._history, done.stage.name
        if done.stage.pool == "candidate":
            return
        if done.outcome != "local" or history.get(KEYS, name) != done.key:
            how = {"key": done.key, "outcome": done.outcome, "reason": done.reason}
            history.set(ARRIVALS, name, how | {"began": self._began, "at": time.time()})
        history.set(KEYS, name, done.key)
        history.set(FORGOTTEN, name, None)
