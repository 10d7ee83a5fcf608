"""Says what a build would run, and why, from records alone."""

from typing import Any, Literal, NamedTuple

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import Members, Visit, needs, walk
from ipubuild.core.engine import families, unshared
from ipubuild.core.engine.deliver import STALE, Delivery
from ipubuild.core.engine.lookup import LOST, Lookup, Miss
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.events import Done, moment
from ipubuild.core.key import observations, reads
from ipubuild.core.key.manifest import job_of
from ipubuild.core.key.reasons import differences
from ipubuild.core.key.resolver import Job, Workspace, resolve
from ipubuild.core.store import leads, origin
from ipubuild.core.store.blob import Blob, Digest, Key, Tree, stored_digests
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.cache import Cache

MOST_NAMES = 20
Fate = Literal["kept", "would fetch", "would run", "may run", "would fail", "would write"]
# What it may ask of the remote: nothing, records, or also the lists from which families' members are made.
Reach = Literal["local", "records", "members"]


class Step(NamedTuple):
    name: str
    fate: Fate
    reason: str = ""


class Forecast:
    def __init__(self, workspace: Workspace, lookup: Lookup, cache: Cache, reach: Reach) -> None:
        self.hits: dict[Stage, Done] = {}
        self.keys: dict[Key, list[Stage]] = {}  # Of the hits, and of the leads to them.
        self._workspace, self._lookup, self._cache, self._reach = workspace, lookup, cache, reach
        self._blobs = cache.store.blobs
        self._misses: dict[Stage, Job] = {}
        self._outputs_of, self._history = workspace.project.outputs, workspace.history
        self._steps: dict[Node, Step] = {}
        self._known: dict[Node, Tree] = {}
        self._members: dict[Family, Members] = {}
        self._makers: dict[Digest, tuple[Stage, list[Blob]]] = {}  # With the blobs that each reads.

    def step(self, node: Node) -> Step:
        self._visit(node)
        return self._steps[node]

    def stages(self, value: Any) -> list[Stage]:
        """All that an input needs, with the members of families as far as they are known."""
        self._visit(value)
        visits = walk(value, self._outputs_of, self._members.get)
        return [visit.node for visit in visits if isinstance(visit.node, Stage)]

    def against_team(self, stage: Stage) -> str:
        """For a miss, how its key differs from that of the team's latest result for the stage."""
        if not (job := self._misses.get(stage)):
            return ""
        if not (team := self._lookup.remote_for(stage)):
            return f"it is not shared, as {unshared.reason(stage, {}, self._cache)}"
        if not (key := team.latest.key(stage.name)):
            return "the team has no result for this stage"
        if not (theirs := team.lookup(key)):
            return f"the team's latest result ({key[:12]}) was revoked, pruned, or signed by no trusted key"
        if isinstance(stage.function, str):
            seen = [name for name in theirs.manifest if name.partition(" ")[0] in observations.KINDS]
            job = observations.extended(job, dict.fromkeys(seen), self._workspace)
        elif stage.is_traced:
            job = reads.extended(job, reads.read_set(theirs.manifest), self._workspace)
        made = f"{moment(theirs.created)}{origin.described(theirs.origin)}"
        found = differences(theirs.manifest, job.manifest, MOST_NAMES) or "the key is the same"
        return f"from the team's latest ({key[:12]}, made {made}) to here: {found}"

    def of_target(self, target: Target) -> list[Step]:
        """A step for each stage that the target needs, and for each file that a build would write."""
        self._visit(target.outputs)
        visits = list(walk(target.outputs, self._outputs_of, self._members.get))
        stale = {}
        if all(visit.node in self._known for visit in visits):
            stale = Delivery(target, self._workspace, self._known.__getitem__).stale()
            self._needing([file for file in stale.values() if isinstance(file, Blob)])
        steps = [self._steps[visit.node] for visit in visits if visit.members is None]
        return steps + [Step(f"build/{target.name}/{name}", "would write", STALE) for name in stale]

    def _visit(self, value: Any) -> None:
        for visit in walk(value, self._outputs_of, self._expand, skip=self._steps):
            try:
                if visit.node not in self._steps:
                    self._steps[visit.node] = Step(visit.node.name, *self._fate(visit))
            except BuildError as error:
                self._steps[visit.node] = Step(visit.node.name, "would fail", str(error))

    def _fate(self, visit: Visit) -> tuple[Fate, str]:
        node, members = visit.node, visit.members or {}
        if waiting := [need.name for need in visit.needs if need not in self._known]:
            return "may run", f"if the output of {listed(waiting, 3)} changes"
        if isinstance(node, Family):
            if not all(stage in self._known for stage in members.values()):
                return "may run", "some of its members would"
            self._known[node] = {key: self._known[stage] for key, stage in members.items()}
            return "kept", ""
        job = job_of(node, self._workspace, self._known.__getitem__)
        found = self._lookup.find(node, job, remote=self._reach != "local", dry_run=True)
        if isinstance(found, Miss):
            self._misses[node] = job
            self._needing(job.stored)
            return "would run", found.reason
        self.hits[node] = found
        lead = leads.key_for(job.key) if node.is_traced else observations.lead_key(job)
        for key in (
            [found.key] if found.key == job.key or not found.record.may_be_shared else [found.key, lead]
        ):
            self.keys.setdefault(key, []).append(node)
        if found.record.passed is False:
            return "would fail", "its failed verdict stands"
        self._known[node] = found.outputs
        for digest in stored_digests(found.outputs):
            self._makers.setdefault(digest, (node, job.stored))
        return ("kept", "") if found.outcome == "local" else ("would fetch", found.reason)

    def _expand(self, family: Family) -> Members | None:
        if all(need in self._known for need in needs(family, self._outputs_of)):
            try:
                listing = resolve(family.over, self._workspace, self._known.__getitem__)
                if self._reach == "members":
                    self._cache.require(listing.stored)
                self._members[family] = families.expand(family, self._blobs, self._history, listing.inputs)
                list(walk(family, self._outputs_of, self._members.get, skip=self._steps))  # It may be faulty.
            except MissingBlob:
                self._needing(listing.stored)
                self._steps[family] = Step(family.name, "may run", "its members are not known yet")
            except BuildError as error:
                self._members.pop(family, None)
                self._steps[family] = Step(family.name, "would fail", str(error))
        return self._members.get(family)

    def _needing(self, blobs: list[Blob]) -> None:
        """A record is enough until someone reads its blobs."""
        pending = list(blobs)
        while pending:
            blob = pending.pop()
            maker, inputs = self._makers.get(blob.digest, (None, []))
            if maker and self._steps[maker].fate == "kept" and not self._blobs.has(blob):
                fate: Fate = "may run" if self._lookup.remote_for(maker) else "would run"
                self._steps[maker] = Step(maker.name, fate, LOST)
                pending += inputs
