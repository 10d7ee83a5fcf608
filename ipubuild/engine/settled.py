"""What one build has settled. Its results belong together: each was built on the others as they stand."""

import threading

from ipubuild.engine.declare.stage import Family, Node, Stage
from ipubuild.engine.declare.walk import Members, OutputsOf, walk
from ipubuild.engine.events import Done


class Settled:
    """A lost output may be made again with other bytes. That is a change, and it unsettles all its readers.

    So whoever settles a node reads `changes` first, and starts again if it is no longer the same.
    """

    def __init__(self, outputs_of: OutputsOf) -> None:
        self.done: dict[Stage, Done] = {}
        self.members: dict[Family, Members] = {}
        self.unsettled: dict[Node, None] = {}  # All that changes have reached, in the order of the graph.
        self.changes = 0
        self._outputs_of = outputs_of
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
            if changes != self.changes:
                return False
            before = self.done.get(done.stage)
            if before and before.outputs != done.outputs:
                self._unsettle_readers(done.stage)
            self.done[done.stage] = done
            return True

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
