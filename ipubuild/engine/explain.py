"""Says what a build would run, and why, from records alone."""

from dataclasses import dataclass
from typing import Any, Literal

from ipubuild.engine.build import LOST, Engine
from ipubuild.engine.declare.stage import Family, Node, Stage, Target, in_order, needs
from ipubuild.engine.deliver import Delivery
from ipubuild.engine.folders import files_of
from ipubuild.engine.key.resolver import Job
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Digest, Tree, stored_digests
from ipubuild.store.blobs import MissingBlob


@dataclass(frozen=True)
class Step:
    name: str
    fate: Literal["kept", "would fetch", "would run", "may run", "would fail", "would write"]
    reason: str = ""


class Forecast:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps: dict[Node, Step] = {}
        self._known: dict[Node, Tree] = {}
        self._members: dict[Node, list[Node]] = {}
        self._jobs: dict[Node, Job] = {}
        self._makers: dict[Digest, Stage] = {}

    def step(self, node: Node) -> Step:
        self._visit(node)
        return self._steps[node]

    def of_target(self, target: Target) -> list[Step]:
        """A step for each stage that the target needs, and for each file that a build would write."""
        engine = self._engine
        self._visit(target.outputs)
        nodes = in_order(target.outputs, engine.project.target)
        writes = []
        if all(node in self._known for node in nodes):
            files = files_of(engine.keys.resolve(target.outputs, self._known.__getitem__).inputs)
            stale = Delivery(engine.root / "build" / target.name, files, engine.keys.hasher).stale()
            self._needing([entry for entry in stale.values() if isinstance(entry, Blob)])
            writes = [
                Step(f"build/{target.name}/{name}", "would write", "missing or different") for name in stale
            ]
        return [self._steps[stage] for node in nodes for stage in self._members.get(node, [node])] + writes

    def _visit(self, value: Any) -> None:
        for node in in_order(value, self._engine.project.target, skip=self._steps):
            waiting = [
                need.name for need in needs(node, self._engine.project.target) if need not in self._known
            ]
            try:
                if waiting:
                    more = f" and {len(waiting) - 3} more" if len(waiting) > 3 else ""
                    reason = f"if the output of {', '.join(waiting[:3])}{more} changes"
                    self._steps[node] = Step(node.name, "may run", reason)
                elif isinstance(node, Family):
                    self._family(node)
                else:
                    self._stage(node)
            except BuildError as error:
                self._steps[node] = Step(node.name, "would fail", str(error))

    def _stage(self, stage: Stage) -> None:
        engine = self._engine
        job = self._jobs[stage] = engine.keys.job(stage, self._known.__getitem__)
        forced = engine.journal.forced(stage)
        record = None if forced else engine.store.records.find(job.key, stage.pool)
        self._steps[stage] = Step(stage.name, "kept")
        if not record and not forced and (remote := engine.team.remote_for(stage)):
            record = remote.lookup(job.key)
            self._steps[stage] = Step(stage.name, "would fetch", engine.journal.why_missed(stage, job))
        if record is None:
            self._needing(job.stored)
            self._steps[stage] = Step(
                stage.name, "would run", forced or engine.journal.why_missed(stage, job)
            )
        elif record.passed is False:
            self._steps[stage] = Step(stage.name, "would fail", "its failed verdict stands")
        else:
            self._known[stage] = record.outputs
            for digest in stored_digests(record.outputs):
                self._makers.setdefault(digest, stage)

    def _family(self, family: Family) -> None:
        over = self._engine.keys.resolve(family.over, self._known.__getitem__)
        try:
            members = self._engine.expand(family, over)
        except MissingBlob:
            self._needing(over.stored)
            self._steps[family] = Step(family.name, "may run", "its members are not known yet")
            return
        self._visit(members)
        self._members[family] = list(members.values())
        self._steps[family] = Step(family.name, "may run", "some of its members would")
        if all(stage in self._known for stage in members.values()):
            self._steps[family] = Step(family.name, "kept")
            self._known[family] = {key: self._known[stage] for key, stage in members.items()}

    def _needing(self, blobs: list[Blob]) -> None:
        """A record is enough until someone reads its blobs."""
        pending = list(blobs)
        while pending:
            blob = pending.pop()
            maker = self._makers.get(blob.digest)
            if maker and self._steps[maker].fate == "kept" and not self._engine.store.blobs.has(blob):
                fate: Literal["may run", "would run"] = (
                    "may run" if self._engine.team.remote_for(maker) else "would run"
                )
                self._steps[maker] = Step(maker.name, fate, LOST)
                pending += self._jobs[maker].stored
