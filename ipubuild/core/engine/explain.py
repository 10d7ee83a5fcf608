"""Says what a build would run, and why, from records alone."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import Visit, distinct
from ipubuild.core.engine import loop, unshared
from ipubuild.core.engine.deliver import STALE, Delivery
from ipubuild.core.engine.lookup import LOST, Lookup, Miss
from ipubuild.core.engine.policy import PULL, Fetch
from ipubuild.core.engine.states import Unsettled
from ipubuild.core.engine.steps import Steps
from ipubuild.core.errors import listed
from ipubuild.core.events import Done, StageFailed, moment
from ipubuild.core.key import facts
from ipubuild.core.key.reasons import differences
from ipubuild.core.store import leads, origin
from ipubuild.core.store.blob import Blob, Digest, Key, leaves
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.records import Record

MOST_NAMES = 20
Fate = Literal["kept", "would fetch", "would run", "may run", "would fail", "would write"]


class Step(NamedTuple):
    name: str
    fate: Fate
    reason: str = ""


class Forecast:
    """It settles stages in a table of its own, under a policy that runs and saves nothing."""

    def __init__(self, steps: Steps, lookup: Lookup, fetch: Fetch) -> None:
        self.hits: dict[Stage, Done] = {}
        self.keys: dict[Key, list[Stage]] = {}  # Of the hits, and of the leads to them.
        self._steps, self._states, self._policy = steps, steps.states, PULL._replace(fetch=fetch, save=False)
        self._lookup, self._workspace, self._cache = lookup, lookup.workspace, lookup.cache
        self._left: loop.Left = {}
        self._fates: dict[Node, Step] = {}
        self._makers: dict[Digest, tuple[Stage, Blob]] = {}

    def step(self, node: Node) -> Step:
        self._visit(node)
        return self._fates[node]

    def stages(self, value: Any) -> list[Stage]:
        """All that an input needs, with the members of families as far as they are known."""
        self._visit(value)
        return [visit.node for visit in self._states.graph(value) if isinstance(visit.node, Stage)]

    def holding(self, stage: Stage) -> list[Record]:
        """Returns all the results, here or on the remote, that a stage's present inputs lead to."""
        return self._lookup.holding(stage, self._steps.unsaved[stage]) if stage in self.hits else []

    def against_team(self, stage: Stage) -> str:
        """For a miss, how its key differs from that of the team's latest result for the stage."""
        if not isinstance(self._left.get(stage), Miss):
            return ""
        job = self._steps.unsaved[stage]
        if not (team := self._lookup.remote_for(stage)):
            return f"it is not shared, as {unshared.reason(stage, {}, self._cache)}"
        if not (key := team.latest.key(stage.name)):
            return "the team has no result for this stage"
        if not (theirs := team.lookup(key)):
            return f"the team's latest result ({key[:12]}) was revoked, pruned, or signed by no trusted key"
        if stage.trace:
            job = facts.extended(job, facts.read_set(theirs.manifest, job), self._workspace)
        made = f"{moment(theirs.created)}{origin.described(theirs.origin)}"
        found = differences(theirs.manifest, job.manifest, MOST_NAMES) or "the key is the same"
        return f"from the team's latest ({key[:12]}, made {made}) to here: {found}"

    def of_target(self, target: Target) -> list[Step]:
        """A step for each stage that the target needs, and for each file that a build would write."""
        self._visit(target.outputs)
        visits = distinct(self._states.graph(target.outputs))
        stale = {}
        if all(self._is_known(visit.node) for visit in visits):
            stale = Delivery(target, self._workspace, self._states.outputs).stale()
            self._needing(file.digest for file in stale.values() if isinstance(file, Blob))
        steps = [self._fates[visit.node] for visit in visits if visit.members is None]
        return steps + [Step(f"build/{target.name}/{name}", "would write", STALE) for name in stale]

    def _visit(self, value: Any) -> None:
        withdrawals = self._states.withdrawals()
        loop.settle(self._steps, value, self._policy, self._left)
        if withdrawals != self._states.withdrawals():
            self.hits, self.keys, self._fates = {}, {}, {}
        for visit in self._states.graph(value, skip=self._fates):
            self._fates[visit.node] = Step(visit.node.name, *self._fate(visit))

    def _fate(self, visit: Visit) -> tuple[Fate, str]:
        node, hold = visit.node, self._left.get(visit.node)
        if waiting := [need.name for need in visit.needs if not self._is_known(need)]:
            return "may run", f"if the output of {listed(waiting, 3)} changes"
        if isinstance(hold, MissingBlob):
            self._needing(hold.digests)
            return "may run", "its members are not known yet"
        if hold and not isinstance(hold, Miss):
            return "would fail", str(hold)
        if isinstance(node, Family):
            return ("kept", "") if self._is_known(node) else ("may run", "some of its members would")
        job = self._steps.unsaved[node]
        if isinstance(hold, Miss):
            self._needing(blob.digest for blob in job.stored)
            return "would run", hold.reason
        found = self.hits[node] = self._states.done(node)
        self.keys.setdefault(found.key, []).append(node)
        if node.trace and found.record.may_be_shared:
            self.keys.setdefault(leads.key_for(job.key), []).append(node)
        if found.record.passed is False:
            return "would fail", "its failed verdict stands"
        for _, blob in leaves(found.outputs):
            self._makers.setdefault(blob.digest, (node, blob))
        return ("kept", "") if found.outcome == "local" else ("would fetch", found.reason)

    def _is_known(self, node: Node) -> bool:
        """Says whether a node has outputs that others can be built on."""
        with suppress(Unsettled, StageFailed):
            self._states.outputs(node)
            return True
        return False

    def _needing(self, digests: Iterable[Digest]) -> None:
        """Marks the stages whose lost blobs would be read. Until then, a record is enough for a hit."""
        pending = list(digests)
        while pending:
            maker, blob = self._makers.get(pending.pop(), (None, None))
            if maker and blob and self._fates[maker].fate == "kept" and not self._cache.store.blobs.has(blob):
                fate: Fate = "may run" if self._lookup.remote_for(maker) else "would run"
                self._fates[maker] = Step(maker.name, fate, LOST)
                pending += [blob.digest for blob in self._steps.unsaved[maker].stored]
