"""What one build has settled. Its results belong together: each was built on the others as they stand."""

import threading
from collections.abc import Callable

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.walk import Members, OutputsOf, walk
from ipubuild.core.events import Done
from ipubuild.core.store.records import Record


class Settled:
    """A lost output may be made again with other bytes, and a result may turn out to be withdrawn.

    Either is a change, and unsettles all its readers. So whoever settles a node reads `changes` first, and
    starts again if it is no longer the same.
    """

    def __init__(self, outputs_of: OutputsOf, is_revoked: Callable[[Record], bool]) -> None:
        self.done: dict[Stage, Done] = {}
        self.members: dict[Family, Members] = {}
        self.unsettled: dict[Node, None] = {}  # All that changes have reached, in the order of the graph.
        self.changes = 0
        self._outputs_of, self._is_revoked = outputs_of, is_revoked
        self._lock = threading.Lock()

    def __contains__(self, node: object) -> bool:
        if not isinstance(node, Family):
            return node in self.done
        members = self.members.get(node)
        return members is not None and all(stage in self.done for stage in members.values())

    def add_members(self, family: Family, members: Members, changes: int) -> None:
        with self._lock:
            if changes == self.changes:
                self.members[family] = members

    def add(self, done: Done, changes: int) -> bool:
        with self._lock:
            if changes != self.changes or self._is_revoked(done.record):
                return False
            before = self.done.get(done.stage)
            if before and before.outputs != done.outputs:
                self._unsettle_readers(done.stage)
            self.done[done.stage] = done
            return True

    def withdraw(self, is_withdrawn: Callable[[Done], bool]) -> None:
        with self._lock:
            for stage in [stage for stage, done in self.done.items() if is_withdrawn(done)]:
                if stage in self.done:
                    self.unsettled[stage] = None
                    self._unsettle_readers(stage)
                    del self.done[stage]

    def _unsettle_readers(self, changed: Stage) -> None:
        self.changes += 1
        stale: set[Node] = {changed}
        for node, reads, _, members in list(
            walk([*self.done, *self.members], self._outputs_of, self.members.get)
        ):
            if stale.isdisjoint([*reads, *(members or {}).values()]):
                continue
            stale.add(node)
            self.unsettled[node] = None
            if isinstance(node, Stage):
                self.done.pop(node, None)
            elif not stale.isdisjoint(reads):  # Its list has changed, so it will have other members.
                for member in self.members.pop(node, {}).values():
                    self.unsettled.pop(member, None)
