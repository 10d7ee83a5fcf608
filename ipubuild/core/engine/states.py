"""The state of each stage and family in one build."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.walk import Members, OutputsOf, Visit, walk
from ipubuild.core.engine.standing import Standing
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Done, StageFailed
from ipubuild.core.scheduler import stepping_aside
from ipubuild.core.store.blob import Digest, Tree, stored_digests
from ipubuild.core.store.records import Records


class State(Enum):
    """A node is *settled* if it is FOUND or DONE. A step that cannot settle one leaves it as it was."""

    OPEN = auto()
    """It has no result. A family may have been listed, and wait for its members."""
    BUSY = auto()
    """One thread is taking its step: keying it, looking it up, running it or listing its members."""
    STALE = auto()
    """It is BUSY, and an input has been withdrawn. The step's result will be discarded."""
    FOUND = auto()
    """A task that builds nothing has found its result, so the checkout's history does not have it."""
    DONE = auto()
    """It has a result, which may be a failed verdict. A family has one for each member."""
    LOST = auto()
    """A blob of its result is needed, and has gone. Its readers stand if the same bytes come back."""
    FAILED = auto()
    """It gave no result, and this build will not try it again."""


class Entry(NamedTuple):
    state: State = State.OPEN
    done: Done | None = None  # A stage's latest result, even if that no longer stands.
    members: Members | None = None
    error: StageFailed | None = None


class Unsettled(Exception):
    """The work must start again, once these nodes are settled too."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes


MOST_REMAKES = 3  # Of one stage for one reader, before giving up on a disk that keeps losing its output.
_OPEN = Entry()
_SETTLED, _TAKEN = (State.FOUND, State.DONE), (State.BUSY, State.STALE)


class States:
    """Any thread may call it. `node in states` says whether the node is settled.

    A result is *withdrawn* if it was revoked, or was lost and came back with other bytes. All that was built
    on it is then OPEN again, and no stage stands on a snapshot's word any more.
    """

    def __init__(self, outputs_of: OutputsOf, records: Records) -> None:
        self.withdrawn: dict[Node, None] = {}  # What must be settled again, in the order of the graph.
        self.standing = Standing({})  # These are OPEN until a stage reads them.
        self._withdrawals = 0
        self._outputs_of, self._records = outputs_of, records
        self._entries: dict[Node, Entry] = {}
        self._makers: defaultdict[Digest, list[Stage]] = defaultdict(list)
        self._revoked = records.revoked
        self._change = threading.Condition()

    def __getitem__(self, node: Node) -> Entry:
        return self._entries.get(node, _OPEN)

    def __contains__(self, node: Any) -> bool:
        return self._entries.get(node, _OPEN).state in _SETTLED

    def entries(self) -> dict[Node, Entry]:
        self.withdrawals()
        return dict(self._entries)

    def members(self, family: Family) -> Members | None:
        return self[family].members

    def graph(self, value: Any, skip: Container[Node] = ()) -> Iterator[Visit]:
        """Visits all that an input needs, with the members of families as far as they are known."""
        return walk(value, self._outputs_of, self.members, skip)

    def result(self, stage: Stage) -> Done | None:
        """Withdraws what has been revoked, and returns the stage's result if it is still settled."""
        self.withdrawals()
        return entry.done if (entry := self[stage]).state in _SETTLED else None

    def done(self, stage: Stage) -> Done:
        if (entry := self[stage]).done is None or entry.state not in _SETTLED:
            raise Unsettled(stage)
        return entry.done

    def outputs(self, node: Node, passed: bool = True) -> Tree:
        """Returns them. Nothing is built on a failed verdict, so with `passed` one is an error."""
        if isinstance(node, Family):
            if (members := self.members(node)) is None:
                raise Unsettled(node)
            return {key: self.outputs(stage, passed) for key, stage in members.items()}
        if (done := self.done(node)).record.passed is False and passed:
            raise StageFailed(done.verdict())
        return done.outputs

    def advance(self, node: Node, step: Callable[[Entry], Entry]) -> Entry | None:
        """Replaces an unsettled node's entry by `step(entry)`, and returns the old one if that stood."""
        with self._change:
            if self[node].state in _TAKEN:
                with stepping_aside():
                    self._change.wait_for(lambda: self[node].state not in _TAKEN)
            if (before := self[node]).state in (*_SETTLED, State.FAILED):
                return None
            self._entries[node] = before._replace(state=State.BUSY)
        after = before
        try:
            after = step(before)
        finally:
            stands = self._replace(node, before, after)
        return before if stands else None

    def adopt(self, stage: Stage) -> bool:
        """Makes a FOUND stage DONE, and says whether it was."""
        with self._change:
            if is_found := self[stage].state is State.FOUND:
                self._entries[stage] = Entry(State.DONE, self[stage].done)
            return is_found

    def lose(self, digests: Sequence[Digest], remakes: Counter[Stage]) -> list[Stage]:
        """Makes the stages that gave these blobs LOST, and returns them. The reader keeps `remakes`."""
        with self._change:
            makers: dict[Stage, None] = {}
            if self.standing and not all(map(self._maker, digests)):
                self.doubt_standing()  # A delivery lacks a file of theirs, so it needs their records.
                return []
            for digest in digests:
                if (maker := self._maker(digest)) is None or remakes[maker] >= MOST_REMAKES:
                    raise BuildError(
                        f"The store keeps losing or damaging the blob {digest}. Is its disk sound?"
                    )
                makers[maker] = None
            remakes.update(makers.keys())
            for maker in filter(self.__contains__, makers):
                self._entries[maker] = self[maker]._replace(state=State.LOST)
            return list(makers)

    def withdrawals(self) -> int:
        """Withdraws what the store has heard is revoked, and counts the withdrawals so far."""
        with self._change:
            if self._revoked is not (revoked := self._records.revoked):
                self._revoked = revoked
                if not revoked.keys().isdisjoint(self.standing.keys()):
                    self.doubt_standing()
                self.withdraw(lambda done: self._records.is_revoked(done.record))
            return self._withdrawals

    def doubt_standing(self) -> None:
        """A standing stage's result may have gone. All that rests on the snapshot is then checked again."""
        with self._change:
            self._withdraw(set())

    def withdraw(self, is_withdrawn: Callable[[Done], bool]) -> None:
        with self._change:
            standing = [entry.done for entry in self._entries.values() if entry.state is not State.OPEN]
            if stages := [done.stage for done in standing if done and is_withdrawn(done)]:
                self._withdraw(set(stages))

    def reopen(self, outdated: set[Node]) -> None:
        """Makes these nodes OPEN, and their readers. It is no withdrawal: what was done with them stands."""
        with self._change:
            self._reopen(outdated, {})

    def _replace(self, node: Node, before: Entry, after: Entry) -> bool:
        with self._change:
            self._change.notify_all()
            self.withdrawals()
            is_revoked = after.done and self._records.is_revoked(after.done.record)
            if self[node].state is State.STALE or is_revoked:
                self._entries[node] = Entry(State.OPEN, after.done, self[node].members)
                return False
            if after.done and after is not before:
                if before.state is State.LOST and before.done and before.done.outputs != after.done.outputs:
                    self._withdraw({node})
                for digest in stored_digests(after.done.outputs):
                    self._makers[digest].append(after.done.stage)
            self._entries[node] = after
            return True

    def _withdraw(self, stale: set[Node]) -> None:
        self._withdrawals += 1
        self.standing.clear()
        self._reopen(stale, self.withdrawn)

    def _reopen(self, stale: set[Node], used: dict[Node, None]) -> None:
        """Makes these nodes OPEN, and all their readers. Those that a task had asked for join `used`."""
        unasked: set[Node] = set()  # Verdicts that were only looked up, and their readers. None may run.
        for node, reads, _, members in list(self.graph(list(self._entries))):
            if stale.isdisjoint(parts := [node, *reads, *(members or {}).values()]):
                continue
            stale.add(node)
            if members and not stale.isdisjoint(reads):  # It will be listed again, with other members.
                for member in members.values():
                    used.pop(member, None)
            state, done, _, error = self[node]
            if (state is State.FOUND and done and done.stage.is_verdict) or not unasked.isdisjoint(parts):
                unasked.add(node)
            elif state in (*_SETTLED, State.LOST):
                used[node] = None
            if not error:
                state = State.STALE if state in _TAKEN else State.OPEN
                self._entries[node] = Entry(state, done, members if stale.isdisjoint(reads) else None)

    def _maker(self, digest: Digest) -> Stage | None:
        """Returns the earliest whose result still has the blob, as a later one may only have passed it on."""
        makers = self._makers[digest]
        results = filter(None, (self[stage].done for stage in makers))
        current = (done.stage for done in results if digest in stored_digests(done.outputs))
        return next(current, makers[0] if makers else None)
