"""Says what a build would run, and why, from records alone."""

from typing import Any, Literal, NamedTuple

from ipubuild.engine import families
from ipubuild.engine.declare.stage import Family, Node, Stage
from ipubuild.engine.declare.target import Target
from ipubuild.engine.declare.walk import Members, Visit, needs, walk
from ipubuild.engine.deliver import STALE, Delivery
from ipubuild.engine.key.manifest import job_of
from ipubuild.engine.key.resolver import Workspace, resolve
from ipubuild.engine.lookup import LOST, Lookup, Miss
from ipubuild.errors import BuildError, listed
from ipubuild.store.blob import Blob, Digest, Tree, stored_digests
from ipubuild.store.blobs import Blobs, MissingBlob

Fate = Literal["kept", "would fetch", "would run", "may run", "would fail", "would write"]


class Step(NamedTuple):
    name: str
    fate: Fate
    reason: str = ""


class Forecast:
    def __init__(self, workspace: Workspace, lookup: Lookup, blobs: Blobs) -> None:
        self._workspace, self._lookup, self._blobs = workspace, lookup, blobs
        self._outputs_of, self._history = workspace.project.outputs, workspace.history
        self._steps: dict[Node, Step] = {}
        self._known: dict[Node, Tree] = {}
        self._members: dict[Family, Members] = {}
        self._makers: dict[Digest, tuple[Stage, list[Blob]]] = {}  # With the blobs that each reads.

    def step(self, node: Node) -> Step:
        self._visit(node)
        return self._steps[node]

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
        found = self._lookup.find(node, job, dry_run=True)
        if isinstance(found, Miss):
            self._needing(job.stored)
            return "would run", found.reason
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
            maker, reads = self._makers.get(blob.digest, (None, []))
            if maker and self._steps[maker].fate == "kept" and not self._blobs.has(blob):
                fate: Fate = "may run" if self._lookup.remote_for(maker) else "would run"
                self._steps[maker] = Step(maker.name, fate, LOST)
                pending += reads
