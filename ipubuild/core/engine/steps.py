"""One step of the loop: it keys a stage, looks it up and on a miss runs it, or it lists a family."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.walk import Members, in_order, needs, walk
from ipubuild.core.engine import families
from ipubuild.core.engine.lookup import Lookup, Miss
from ipubuild.core.engine.policy import Policy
from ipubuild.core.engine.states import Entry, State, States, Unsettled
from ipubuild.core.errors import BuildError, listed, prefixed, suggestion
from ipubuild.core.events import UNCHANGED, Done, Listener, StageFailed
from ipubuild.core.key import facts
from ipubuild.core.key.manifest import job_of
from ipubuild.core.key.resolver import Forerunner, Job, resolve
from ipubuild.core.key.working_folder import TOP
from ipubuild.core.run import logs
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blobs import CANNOT_WRITE, MissingBlob
from ipubuild.core.store.records import DOUBT, Record

if TYPE_CHECKING:
    from ipubuild.core.engine.launch import Launcher

GUESSED_SECONDS = 1.0  # With no record of any stage, the longest path is then the one with most stages.
Hold = Exception  # Why a step left its node unsettled: a failure, or else a Miss or a MissingBlob.


class Steps:
    def __init__(
        self, lookup: Lookup, listener: Listener, locks: Locks, launcher: Callable[[], "Launcher"], jobs: int
    ) -> None:
        self._lookup, self._listener, self._locks, self._launcher = lookup, listener, locks, launcher
        self._cache, self._store, self._workspace = lookup.cache, lookup.cache.store, lookup.workspace
        self._remakes: defaultdict[Node, Counter[Stage]] = defaultdict(Counter)
        self._overlooked: set[str] = set()  # A build names each once.
        self.jobs, self.outputs_of = jobs, lookup.workspace.project.outputs
        self.states = States(self.outputs_of, self._store.records)
        self.unsaved: dict[Stage, Job] = {}  # What was keyed under a policy that saves nothing.

    def take(self, node: Node, policy: Policy) -> Hold | None:
        """Settles a node whose needs are settled, or returns why the policy does not let it."""
        try:
            before = self.states.advance(node, lambda entry: self._next(node, entry, policy))
        except StageFailed:
            raise
        except (Miss, MissingBlob, BuildError, OSError) as hold:
            return hold
        state, done, members, error = self.states[node]
        if error:
            raise error
        if before and done and policy.save:
            if not before.done and done.outcome != "ran":
                self._store.count(done.stage.pool, hits=1, saved_ms=round(1000 * done.record.seconds))
            if state is State.DONE and not (before.state is State.LOST and done is before.done):
                self.announce(done)
        if node not in self.states:
            raise Unsettled(*(members or {}).values())
        return None

    def job(self, stage: Stage) -> Job:
        if stage.pool not in self._store.pools:
            raise BuildError(f"There is no pool {stage.pool!r}. {suggestion(stage.pool, self._store.pools)}")
        job = job_of(stage, self._workspace, self.states.outputs)
        if (before := self._sharing(stage)) and not stage.subject:
            # It may use any of their work, and not only their outputs.
            job = facts.with_facts(
                job, {f"after {each.name}": f"#{self.states.done(each).key}" for each in before}
            )
        return job

    def find_or_run(self, stage: Stage, job: Job, lost: bool) -> Done:
        with prefixed("Cannot use the store", OSError):
            found = self._lookup.find(stage, job, lost=lost)
            if isinstance(found, Done):
                return found
            job.forerunners = self._forerunners(stage)
            self._cache.require(
                [*job.stored, *(blob for each in job.forerunners for blob in each.job.stored)]
            )
        self.states.withdrawals()  # Either request may have been the first to hear of a revocation.
        if self.states[stage].state is State.STALE:
            raise Unsettled
        self._launcher().expect(stage)
        with self._locks.in_store(_work(job), stage.name, "another build or stage, which is making it"):
            again = self._lookup.find(stage, job, remote=False, lost=lost)
            if isinstance(again, Done):
                return replace(again, reason="just made by another build or stage")
            known = [each for each in (*job.known, again.earlier) if each and each.passed is not None]
            job = replace(job, revoked=self._store.records.revoked, known=known, private=self._private(stage))
            done = self._launcher().run(stage, job, found.reason, lost)
            self._store.count(stage.pool, runs=1)
            with prefixed(CANNOT_WRITE, OSError):
                self._lookup.add(stage, job, done.record)
        earlier = again.earlier
        is_cached = DOUBT not in done.record.manifest
        if earlier and is_cached and earlier.outputs != done.outputs and earlier.passed is None:
            self._listener.warn(f"{stage.name} is not deterministic: the same inputs gave different bytes.")
        return done

    def is_outdated(self, done: Done) -> bool:
        """A traced stage's job has only its first key, and the store knows what follows from that."""
        with suppress(BuildError, OSError, Unsettled):
            if (job := self.job(done.stage)).key == done.key:
                return False
            found = self._lookup.find(done.stage, job, remote=False, dry_run=True)
            return isinstance(found, Miss) or found.key != done.key
        return True

    def is_kept(self, done: Done) -> bool:
        """Looks up again a result that is new here, as the next build will."""
        stage = done.stage
        if done.record.passed is False or DOUBT in done.record.manifest:
            return False
        if done.outcome == "local" and done.reason == UNCHANGED:
            return True
        with suppress(BuildError, OSError, Unsettled):
            if stage.trace or stage.is_verdict:
                found = self._lookup.find(stage, self.job(stage), remote=False)
                record = found.record if isinstance(found, Done) else None
            else:
                record = self._store.records.use(done.key, stage.pool)
            return record is not None and _identity(record) == _identity(done.record)
        return False

    def announce(self, done: Done) -> None:
        """Puts a result in the checkout's history, and repeats its warning and any log that is new here."""
        if done.record.passed is None and done.record.summary:
            self._listener.warn(f"{done.stage.name}: {done.record.summary}")
        if names := facts.overlooked(
            done.record.manifest, done.stage, self._workspace.root, self._overlooked
        ):
            self._overlooked.update(names)
            self._listener.warn(
                f"{done.stage.name} looked for {listed(names, 5)}, which the project has and its inputs lack."
            )
        if self._workspace.history.note(done) and done.outcome != "ran" and done.record.log:
            self._listener.arrived(replace(done, log=logs.shown(self._cache.log(done.record) or b"")))

    def prefetch(self, nodes: list[Node]) -> None:
        """Once the remote is open, empties the list, and asks for its stages' records all at once."""
        while nodes and self._cache.opened:
            if isinstance(stage := nodes.pop(), Stage) and self.states[stage] == Entry() and not stage.after:
                with suppress(BuildError, OSError, Unsettled):
                    if all(need in self.states for need in needs(stage, self.outputs_of)):
                        self._lookup.prefetch(stage, self.job(stage))

    def seconds(self, node: Node) -> float:
        """Returns how long the last result that this checkout used took to make, or else a guess."""
        if isinstance(node, Family):
            return 0
        with suppress(OSError):
            if record := self._workspace.history.last_record(node):
                return record.seconds
        return GUESSED_SECONDS

    def _sharing(self, stage: Stage) -> list[Stage]:
        """Returns those of its needs that share its scratch folder, unless the tool checks that itself."""
        if not (scratch := stage.scratch_folder) or not scratch.name or scratch.keep:
            return []
        stages = (need for need in needs(stage, self.outputs_of) if isinstance(need, Stage))
        return [need for need in stages if need.scratch_folder and need.scratch_folder.name == scratch.name]

    def _forerunners(self, stage: Stage) -> list[Forerunner]:
        found: list[Forerunner] = []
        for each in in_order(self._sharing(stage), self._sharing, lambda node: node.name):
            job = replace(self.job(each), forerunners=tuple(found))
            found.append(Forerunner(each, job, self.states.done(each).key))
        return found

    def _private(self, stage: Stage) -> list[Done]:
        """Returns the results that a stage reads, and that are not for the team."""
        nodes = needs(stage, self.outputs_of)
        nodes += [each for node in nodes for each in (self.states[node].members or {}).values()]
        results = filter(None, (self.states[node].done for node in nodes))
        return [done for done in results if not done.stage.shared or done.record.secret]

    def _next(self, node: Node, entry: Entry, policy: Policy) -> Entry:
        """Returns the node's next entry. Only a policy that runs the node remakes its inputs, or fails it."""
        try:
            try:
                if isinstance(node, Family):
                    return self._listed(node, entry, policy)
                return self._settled(node, entry, policy)
            except MissingBlob as missing:
                if not policy.runs(node):
                    raise
                raise Unsettled(*self.states.lose(missing.digests, self._remakes[node])) from None
        except (BuildError, OSError, UnicodeError) as error:
            if isinstance(error, StageFailed) or not policy.runs(node):
                raise
            failure = StageFailed(
                f"{node.name}: {error}", error.seconds if isinstance(error, BuildError) else 0
            )
            failure.__cause__ = error
            return Entry(State.FAILED, error=failure)

    def _settled(self, stage: Stage, entry: Entry, policy: Policy) -> Entry:
        if (key := self.states.standing.key(stage)) and not entry.done:
            if record := self._store.records.use(key, stage.pool):
                return Entry(State.DONE, Done(stage, "local", UNCHANGED, record))
            self.states.doubt_standing()
        job, lost, asks = self.job(stage), entry.state is State.LOST, policy.fetch != "nothing"
        if not policy.save:
            self.unsaved[stage] = job
        if policy.runs(stage):
            done = self.find_or_run(stage, job, lost)
        else:
            found = self._lookup.find(stage, job, remote=asks, dry_run=not policy.save, lost=lost)
            if isinstance(found, Miss):
                raise found
            if policy.save and not asks and self._lookup.doubts(stage, found.record):
                raise Miss("the team may have a newer verdict")
            done = found
        last = entry.done
        if last and (last.key, last.record.created) == (done.key, done.record.created):
            done = last if lost or last.outcome != "local" else done  # It says how the result came here.
        return Entry(State.DONE if policy.runs(stage) else State.FOUND, done)

    def _listed(self, family: Family, entry: Entry, policy: Policy) -> Entry:
        def members_of(each: Family) -> Members | None:
            return members if each is family else self.states.members(each)

        if (members := entry.members) is None:
            listing = resolve(family.over, self._workspace, lambda node: self.states.outputs(node, False))
            if policy.fetch == "blobs":
                self._cache.require(listing.stored)
            members = families.expand(family, self._store.blobs, self._workspace.history, listing.inputs)
            # Only now can a cycle through a member be seen.
            list(walk(family, self.outputs_of, members_of, skip=self.states))
        is_whole = all(member in self.states for member in members.values())
        return Entry(State.DONE if is_whole else State.OPEN, members=members)


def _identity(record: Record) -> tuple[object, ...]:
    return record.key, record.created, record.contradicted


def _work(job: Job) -> str:
    """Names the lock that two runs of one job share. A traced command's first key lacks its files."""
    return job.key + (job.folder.state("tree", TOP) if job.folder else "")
