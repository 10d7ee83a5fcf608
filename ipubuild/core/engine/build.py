"""One build. It walks the graph, and settles each stage: it keys it, looks it up, and on a miss runs it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import Members, Visit, needs, walk
from ipubuild.core.engine import families
from ipubuild.core.engine.deliver import Delivery
from ipubuild.core.engine.lookup import Lookup
from ipubuild.core.engine.recovery import Recovery
from ipubuild.core.engine.settled import Settled
from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.core.events import Arrival, Done, Failure, Listener, StageFailed, failed_row
from ipubuild.core.key.content import Resolved
from ipubuild.core.key.history import History
from ipubuild.core.key.manifest import job_of
from ipubuild.core.key.resolver import Job, Workspace, resolve
from ipubuild.core.run import logs
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blob import Tree
from ipubuild.core.store.blobs import CANNOT_WRITE, MissingBlob
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.disk import unique_name

if TYPE_CHECKING:
    from ipubuild.core.engine.explain import Forecast, Reach
    from ipubuild.core.engine.launch import Launcher
    from ipubuild.core.engine.remote_execution import Cluster, Order

T = TypeVar("T")
GUESSED_SECONDS = 1.0  # With no record of any stage, the longest path is then the one with most stages.


class Engine:
    """Any thread may call it. It settles each Stage object once, so a new build needs a new engine."""

    def __init__(self, project: Project, cache: Cache, listener: Listener, jobs: int, always: bool) -> None:
        self.cluster: Cluster | None = None  # If it is set before any stage runs, shared commands run there.
        self._outputs_of = project.outputs
        self._cache, self._store = cache, cache.store
        self._listener, self._jobs, self._always = listener, jobs, always
        self._history = History(cache.store, project.root, always)
        self._workspace = Workspace(project, self._history, cache.folder, cache.policy.salt)
        self._lookup = Lookup(cache, self._workspace)
        self._is_revoked = cache.store.records.is_revoked
        self._settled = Settled(project.outputs, self._is_revoked)
        cache.store.records.on_revoked = partial(
            self._settled.withdraw, lambda done: self._is_revoked(done.record)
        )
        self._done, self._members = self._settled.done, self._settled.members
        self._restored: set[Stage] = set()  # Fetched ahead of any build, so not yet in the history.
        self._failed: dict[Node, StageFailed] = {}
        self._recovery = Recovery(self._done, self._remake)
        self._locks: dict[Node | None, threading.RLock] = {}
        self._file_locks = Locks(cache.store, listener)
        self._launching: Launcher | None = None
        self._is_closed = False

    @property
    def changes(self) -> int:
        """How often a result that was in use has been withdrawn, or made again with other bytes."""
        return self._settled.changes

    @property
    def checkout(self) -> str:
        return self._history.checkout

    @property
    def began(self) -> float:
        return self._history.began

    def consult_team(self) -> str:
        """From here on, nothing that was revoked is used, nor a verdict if the remote has a newer one.

        It returns why the remote could not be asked, if it could not.
        """
        with self._lock(None):
            if (remote := self._cache.remote) and not self._lookup.doubts_passes:
                self._lookup.doubts_passes = True
                self._settled.withdraw(lambda done: done.outcome == "local" and done.record.passed is True)
        return remote.contact() if remote else ""

    def build(self, value: Any, *, across_targets: bool = True) -> list[Visit]:
        """Settles all that an input needs, and gives that graph. Blobs are fetched only when read."""
        self._settle_all(value)
        return self.graph(value, across_targets=across_targets)

    def graph(self, value: Any, *, across_targets: bool = True) -> list[Visit]:
        """All that an input needs, with the members of families as far as they are known."""
        return list(walk(value, self._outputs_of if across_targets else None, self._members.get))

    def ensure(self, stage: Stage) -> Done:
        while not (done := self._done.get(stage)):
            self._settle_all(stage)
        return done

    def settle_again(self) -> None:
        """Settles all that was built on bytes that have been replaced. Verdicts come first, and must pass."""
        while nodes := [node for node in list(self._settled.unsettled) if node not in self._settled]:
            verdicts = [node for node in nodes if isinstance(node, Stage) and node.pool == "verdict"]
            self._settle_all(verdicts or nodes)
            for verdict in verdicts:
                self._outputs(verdict, passed=True)
        for node in list(self._settled.unsettled):
            self._outputs(node, passed=True)

    def keep(self, stage: Stage, *, remote: bool = False) -> Done | None:
        """Settles a stage only if the local store has it, or with `remote` the remote."""
        with self._lock(stage), suppress(BuildError, OSError):  # `ensure` will meet it again, and report it.
            if stage not in self._done and stage not in self._failed:
                changes = self.changes
                found = self._lookup.find(stage, self._job(stage), remote=remote)
                if isinstance(found, Done) and (remote or not self._lookup.doubts(stage, found.record)):
                    self._restored.update([stage] if remote else [])
                    self._note(found, changes)
            if not remote and stage in self._restored and (done := self._done.get(stage)):
                self._restored.remove(stage)
                self._announce(done)
        return self._done.get(stage)

    def restore(self, value: Any) -> list[Node]:
        """Settles all that the store and the remote have of what an input needs, and gives the rest."""

        def members_of(family: Family) -> Members | None:
            with suppress(BuildError):
                if all(need in self._settled for need in needs(family, self._outputs_of)):
                    listing = self.resolve(family.over).stored
                    if not self._cache.absent(listing) and all(map(self._store.blobs.is_sound, listing)):
                        return self.members(family)
            return None

        nodes = []
        for node, reads, *_ in walk(value, self._outputs_of, members_of):
            nodes.append(node)
            if isinstance(node, Stage) and all(read in self._settled for read in reads):
                self.keep(node, remote=True)
        return [node for node in nodes if node not in self._settled]

    def members(self, family: Family) -> Members:
        """Settles the stage that lists them, and none of the members."""
        with self._settling(family):
            while (members := self._members.get(family)) is None:
                changes = self.changes
                members = self.read(
                    family.over, partial(families.expand, family, self._store.blobs, self._history)
                )
                # Only now can a cycle through a member be seen.
                known = {**self._members, family: members}
                visits = list(walk(family, self._outputs_of, known.get, skip=self._done))
                self._settled.add_members(family, members, changes)
                if self._cache.opened:
                    self._prefetch(visits)
            return members

    def resolve(self, value: Any) -> Job:
        """An input's content, by digest."""
        self._settle_all(value)
        return resolve(value, self._workspace, self._outputs)

    def read(self, value: Any, reader: Callable[[Resolved], T]) -> T:
        """Calls `reader` with an input whose blobs are in the store, and again if it finds one damaged."""

        def attempt() -> T:
            job = self.resolve(value)
            self._cache.require(job.stored)
            return reader(job.inputs)

        return self._recovery.retrying(attempt)

    def load(self, value: Any, annotation: type[T]) -> T:
        """Any input, such as a stage or one of its outputs, decoded. A Path lasts until the cache closes."""
        from ipubuild.core.run.values import load

        def decode(inputs: Resolved) -> T:
            folder = self._store.disk.folder(self._store.lease.folder / unique_name())
            return cast(T, load(inputs, annotation, self._store.blobs, folder, ""))

        return self.read(value, decode)

    def debug(self, stage: Stage, profile: Path | None) -> None:
        """Settles what it needs, and hands it the terminal. Nothing is kept."""

        def attempt() -> None:
            self._settle_all(stage.args)
            self._cache.require((job := self._job(stage)).stored)
            # A function's own process could not have a damaged blob made again.
            if damaged := [blob.digest for blob in job.stored if not self._store.blobs.is_sound(blob)]:
                raise MissingBlob(*damaged)
            self._launcher().debug(stage, job, profile)

        with prefixed(stage.name):
            self._recovery.retrying(attempt)

    def serve(self, order: "Order") -> Done:
        """Finds or runs a stage for another machine's build."""
        from ipubuild.core.engine.remote_execution import accepted

        job, done = accepted(order, self._workspace), None
        while not done:
            done = self._find_or_run(order.stage, job, order.is_lost)
        return done

    def look_again(self) -> None:
        """Call it after anything has run that may have changed files."""
        self._workspace.look_again()

    def watched(self) -> dict[str, Any]:
        """What the build has looked at so far: see watching.py."""
        from ipubuild.core.engine.watching import snapshot

        return snapshot(self._workspace)

    def is_delivered(self, target: Target) -> bool:
        return self._delivery(target).is_current()

    def undelivered(self, target: Target) -> list[str]:
        """The files that build/T/ lacks, or has with other bytes."""
        return list(self._delivery(target).stale())

    def deliver(self, target: Target) -> list[str]:
        """Brings build/T/ up to date, and returns the names of the files that it wrote."""

        def attempt() -> list[str]:
            self.settle_again()
            return self._delivery(target).update(self._cache, self._file_locks)

        with prefixed(f"Cannot write build/{target.name}", (OSError, UnicodeError)):
            changes, names = self.changes, self._recovery.retrying(attempt)
            # Its own download may have been the first to hear of a revocation.
            return names if changes == self.changes else sorted({*names, *self._recovery.retrying(attempt)})

    def forecast(self, reach: "Reach" = "records") -> "Forecast":
        from ipubuild.core.engine.explain import Forecast

        return Forecast(self._workspace, self._lookup, self._cache, reach)

    def failure(self, name: str) -> Failure | None:
        return self._history.failure(name)

    def forget(self, nodes: Iterable[Node]) -> None:
        """Makes these run when they are next needed in this checkout, whatever the store holds."""
        self._history.forget(nodes)

    def arrival(self, name: str) -> Arrival | None:
        return self._history.arrival(name)

    def seconds(self, stage: Stage) -> float:
        """How long it took to make the last result that this checkout used, or else a guess."""
        with suppress(OSError):
            if record := self._history.last_record(stage):
                return record.seconds
        return GUESSED_SECONDS

    def results(self) -> dict[Stage, Done]:
        return dict(self._done)

    def failures(self) -> dict[Node, StageFailed]:
        return dict(self._failed)

    def rows(self) -> list[dict[str, Any]]:
        """What became of each stage, for build/last-run.json."""
        failed = self.failures()
        rows = [done.row() for stage, done in self.results().items() if stage not in failed]
        return rows + [failed_row(node.name, str(error)) for node, error in failed.items()]

    def close(self) -> None:
        """Ends the stages that are running, and starts no more."""
        with self._lock(None):
            self._is_closed = True
        self._file_locks.close()
        if self._launching:
            self._launching.close()
        self._history.save()

    def _settle_all(self, value: Any) -> None:
        """Side by side, where the graph allows it."""
        visits = walk(value, self._outputs_of, skip=self._done)
        pending = [visit for visit in visits if visit.node not in self._settled]
        if len(pending) < 2:
            for visit in pending:
                self._settle(visit.node)
            return
        from concurrent.futures import Future, ThreadPoolExecutor

        def settle(visit: Visit) -> None:
            for need in filter(queued.__contains__, visit.needs):
                queued[need].result()
            self._settle(visit.node)

        # A thread waits for what its stage reads, which was queued before it. So there are threads to spare.
        threads, queued = ThreadPoolExecutor(4 * self._jobs), dict[Node, Future[None]]()
        try:
            for visit in pending:
                queued[visit.node] = threads.submit(settle, visit)
            for future in queued.values():
                future.result()
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    def _settle(self, node: Node) -> None:
        """Looks a stage up or runs it, and tries again after recovering any input that was lost."""
        if isinstance(node, Family):
            self._settle_all(self.members(node))
            return
        with self._settling(node):
            if node not in self._done:
                self._recovery.retrying(partial(self._make, node))

    def _remake(self, stage: Stage) -> None:
        with self._settling(stage):
            self._make(stage, lost=True)

    def _make(self, stage: Stage, lost: bool = False) -> None:
        """If any output changes meanwhile, it checks that the stage's key still stands."""
        done, key = None, None
        while True:
            changes, job = self.changes, self._job(stage)
            if done is None or (job.key, job.facts) != key or self._is_revoked(done.record):
                done, key = self._find_or_run(stage, job, lost), (job.key, job.facts)
            if done and self._note(done, changes):
                return

    def _find_or_run(self, stage: Stage, job: Job, lost: bool) -> Done | None:
        """None if an input may have been withdrawn meanwhile."""
        changes = self.changes
        with prefixed("Cannot use the store", OSError):
            found = self._lookup.find(stage, job, lost=lost)
            if isinstance(found, Done):
                return found
            self._cache.require(job.stored)
        if changes != self.changes:
            return None
        with self._file_locks.in_store(job.key, stage.name, "another build or stage, which is making it"):
            again = self._lookup.find(stage, job, remote=False, lost=lost)
            if isinstance(again, Done):
                return replace(again, reason="just made by another build or stage")
            done = self._launcher().run(stage, job, found.reason, lost)
            self.look_again()
            with prefixed(CANNOT_WRITE, OSError):
                self._lookup.add(stage, job, done.record)
        earlier = again.earlier
        if earlier and earlier.key == done.key and earlier.outputs != done.outputs and earlier.passed is None:
            self._listener.warn(f"{stage.name} is not deterministic: the same inputs gave different bytes.")
        return done

    def _launcher(self) -> "Launcher":
        """Made on first use, so that a no-op imports nothing that runs stages."""
        from ipubuild.core.engine.launch import Launcher

        with self._lock(None):
            if self._is_closed:
                raise BuildError("The build was interrupted.")
            self._launching = self._launching or Launcher(
                self._cache,
                self._workspace,
                self._listener,
                self._file_locks,
                self._jobs,
                self._always,
                self.cluster,
            )
            return self._launching

    def _note(self, done: Done, changes: int) -> bool:
        """Settles a stage that was keyed after this many `changes`, unless there has been another."""
        before = self._done.get(done.stage)
        if before and before.outputs == done.outputs and done.outcome != "ran":
            return True
        if not self._settled.add(done, changes):
            return False
        if done.outcome == "ran":
            self._store.count(done.stage.pool, runs=1)
        elif not before:
            self._store.count(done.stage.pool, hits=1, saved_ms=round(1000 * done.record.seconds))
        self._recovery.note(done)
        if done.outcome == "ran" or done.stage not in self._restored:
            self._announce(done)
        return True

    def _announce(self, done: Done) -> None:
        if done.record.passed is None and done.record.summary:
            self._listener.warn(f"{done.stage.name}: {done.record.summary}")
        if self._history.note(done) and done.outcome != "ran" and done.record.log:
            self._listener.arrived(replace(done, log=logs.shown(self._cache.log(done.record) or b"")))

    @contextmanager
    def _settling(self, node: Node) -> Iterator[None]:
        """Holds a stage or a family for this thread. A failure is remembered, so it is not tried twice."""
        with self._lock(node):
            if node in self._failed:
                raise self._failed[node]
            try:
                yield
            except StageFailed:
                raise
            except (BuildError, OSError, UnicodeError) as error:
                self._failed[node] = StageFailed(f"{node.name}: {error}")
                raise self._failed[node] from error

    def _job(self, stage: Stage) -> Job:
        if stage.pool not in self._store.pools:
            raise BuildError(f"There is no pool {stage.pool!r}. {suggestion(stage.pool, self._store.pools)}")
        return job_of(stage, self._workspace, partial(self._outputs, passed=True))

    def _outputs(self, node: Node, passed: bool = False) -> Tree:
        """Nothing is built on a failed verdict, so with `passed` one is an error."""
        if isinstance(node, Family):
            return {key: self._outputs(stage, passed) for key, stage in self.members(node).items()}
        done = self.ensure(node)
        if passed and done.record.passed is False:
            raise StageFailed(done.verdict())
        return done.outputs

    def _delivery(self, target: Target) -> Delivery:
        self._settle_all(target.outputs)
        return Delivery(target, self._workspace, partial(self._outputs, passed=True))

    def _prefetch(self, visits: list[Visit]) -> None:
        """Asks for a family's records all at once, however few stages may run at a time."""
        for node, reads, after, _ in visits:
            if isinstance(node, Stage) and not after and all(read in self._settled for read in reads):
                with suppress(BuildError, OSError):
                    self._lookup.prefetch(node, self._job(node))

    def _lock(self, node: Node | None) -> "threading.RLock":
        return self._locks.setdefault(node, threading.RLock())
