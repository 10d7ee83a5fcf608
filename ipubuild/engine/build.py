"""One build: for each stage it keeps the stored result, restores a shared one, or runs the stage."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ipubuild.engine import families
from ipubuild.engine.declare.project import Project
from ipubuild.engine.declare.stage import Family, Node, Stage, Target, in_order, needs
from ipubuild.engine.deliver import Delivery
from ipubuild.engine.events import Done, Listener, StageFailed
from ipubuild.engine.folders import files_of
from ipubuild.engine.history import History
from ipubuild.engine.journal import Journal
from ipubuild.engine.key.manifest import Keys
from ipubuild.engine.key.resolver import Job
from ipubuild.engine.recovery import Mender
from ipubuild.engine.team import Team
from ipubuild.errors import BuildError, suggestion
from ipubuild.machine import cores
from ipubuild.store.blob import Tree, leaves
from ipubuild.store.disk import unique_name
from ipubuild.store.policy import load_policy
from ipubuild.store.records import Record
from ipubuild.store.remote.settings import load_settings
from ipubuild.store.store import Store

if TYPE_CHECKING:
    from ipubuild.engine.run.runner import Runner

T = TypeVar("T")
LOST = "its output was evicted or damaged"


class Engine:
    """Any thread may call it. It settles each Stage object once, so a new build needs a new engine."""

    def __init__(
        self,
        project: Project | Path,
        *,
        store: Path | None = None,
        jobs: int | None = None,
        always: bool = False,
        listener: Listener | None = None,
        remote: bool = True,
    ) -> None:
        self.project = project if isinstance(project, Project) else Project(project.resolve(), {})
        self.root = self.project.root
        self.policy = load_policy(self.root)
        sharing = load_settings(self.policy, self.root)
        folder = (store or self.policy.store).resolve()
        with _disk_faults(f"Cannot use the store at {folder}"):
            self.store = Store(folder, self.policy.pools, sharing.trusted)
        self.history = History(self.store, self.root)
        self.keys = Keys(self.root, self.history, (self.root / "build", folder), self.project.target)
        self.jobs = jobs or cores()
        self.always = always
        self.listener = listener or Listener()
        self.journal = Journal(self.history, self.store.records, always)
        self.team = Team(self.store, sharing if remote and sharing.url else None, self.listener)
        self.done: dict[Stage, Done] = {}
        self._failed: dict[Stage, StageFailed] = {}
        self._members: dict[Family, dict[str, Stage]] = {}
        self._mender = Mender(self.done, self._remake)
        self._locks: dict[Node | None, threading.RLock] = {}
        self._slots = threading.Semaphore(self.jobs)
        self._runner: Runner | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ensure(self, stage: Stage) -> Done:
        """The stage's record, by whatever it takes. Its blobs are fetched or remade only when read."""
        if stage not in self.done:
            self.ensure_all(stage)
        return self.done[stage]

    def ensure_all(self, value: Any) -> None:
        """Settles every stage that an input mentions, side by side where they allow it."""
        nodes = in_order(value, self.project.target, skip=self.done)
        nodes = [node for node in nodes if not self._is_settled(node)]
        if len(nodes) < 2:
            for node in nodes:
                self._outputs(node)
            return
        from concurrent.futures import ThreadPoolExecutor

        # A thread waits for what its stage reads, which was queued before it. So there are threads to spare.
        threads = ThreadPoolExecutor(4 * self.jobs)
        try:
            list(threads.map(self._outputs, nodes))
        finally:
            threads.shutdown(cancel_futures=True)

    def keep(self, stage: Stage) -> Done | None:
        """Settles a stage only if the local store has its record."""
        with self._lock(stage):
            if stage not in self.done and stage not in self._failed and not self.journal.forced(stage):
                with suppress(BuildError, OSError):  # `ensure` will meet it again, and report it.
                    job = self._job(stage)
                    if record := self.team.use(stage, job.key):
                        self._settle(Done(stage, "local", self.journal.why_kept(stage, job), record))
            return self.done.get(stage)

    def restore(self, stage: Stage) -> Done | None:
        """Settles a stage only if the local store or the remote has its record."""
        with self._lock(stage):
            is_wanted = not self.keep(stage) and not self.journal.forced(stage)
            if is_wanted and (done := self._from_remote(stage, self._job(stage))):
                self._settle(done)
            return self.done.get(stage)

    def members(self, family: Family) -> dict[str, Stage]:
        with self._lock(family):
            if family not in self._members:
                self._members[family] = self.reading(family.over, partial(self.expand, family))
                if self.team.opened:
                    self._look_ahead(self._members[family].values())
            return self._members[family]

    def expand(self, family: Family, over: Job) -> dict[str, Stage]:
        members = families.members(family, over.inputs, self.store.blobs)
        self.journal.hand_down(family, members.values())
        return members

    def load(self, value: Any, annotation: Any) -> Any:
        """Any input, such as a stage or one of its outputs, decoded. A Path lasts until the engine closes."""
        from ipubuild.engine.run.values import load

        def decode(job: Job) -> Any:
            folder = self.store.disk.folder(self.store.lease.folder / unique_name())
            return load(job.inputs, annotation, self.store.blobs, folder, "")

        return self.reading(value, decode)

    def reading(self, value: Any, read: Callable[[Job], T]) -> T:
        """Calls `read` with the input resolved, and again after mending any blob that it finds missing."""
        self.ensure_all(value)

        def attempt() -> T:
            job = self.keys.resolve(value, self._outputs)
            self.team.require(job.stored)
            return read(job)

        return self._mender.retrying(attempt)

    def delivery(self, target: Target) -> Delivery:
        self.ensure_all(target.outputs)
        files = files_of(self.keys.resolve(target.outputs, self._passed_outputs).inputs)
        return Delivery(self.root / "build" / target.name, files, self.keys.hasher)

    def deliver(self, target: Target) -> list[str]:
        """Brings build/T/ up to date, and returns the names of the files that it wrote."""
        with _disk_faults(f"Cannot write build/{target.name}"):
            return self._mender.retrying(lambda: self.delivery(target).update(self.store, self.team))

    def report(self) -> dict[str, Any]:
        rows = [done.row() for stage, done in list(self.done.items()) if stage not in self._failed]
        for stage, error in list(self._failed.items()):
            rows.append(
                {"name": stage.name, "outcome": "failed", "seconds": 0, "peak_rss": 0, "reason": str(error)}
            )
        return {"stages": rows} | self.team.traffic()

    def stop(self) -> None:
        """Ends the stages that are running, and starts no more."""
        if self._runner:
            self._runner.close()
        if self.team.opened:
            self.team.opened.finish(abandon=isinstance(sys.exception(), KeyboardInterrupt))

    def close(self) -> None:
        self.stop()
        self.history.save()
        try:
            self.store.close()
        except OSError as error:
            self.listener.warn(f"could not tidy the store: {error}")

    def _lock(self, node: Node | None) -> "threading.RLock":
        return self._locks.setdefault(node, threading.RLock())

    def _is_settled(self, node: Node) -> bool:
        if isinstance(node, Stage):
            return node in self.done
        return node in self._members and all(stage in self.done for stage in self._members[node].values())

    def _outputs(self, node: Node) -> Tree:
        if isinstance(node, Family):
            members = self.members(node)
            self.ensure_all(members)
            return {key: self.done[stage].outputs for key, stage in members.items()}
        if node not in self.done:
            with self._lock(node):
                if node not in self.done:
                    self._make(node, partial(self._mender.retrying, partial(self._keep_restore_or_run, node)))
        return self.done[node].outputs

    def _passed_outputs(self, node: Node) -> Tree:
        """Nothing is built on a failed verdict."""
        outputs = self._outputs(node)
        for stage in [node] if isinstance(node, Stage) else self.members(node).values():
            if self.done[stage].record.passed is False:
                raise StageFailed(self.done[stage].verdict())
        return outputs

    def _job(self, stage: Stage) -> Job:
        if stage.pool not in self.store.pools:
            raise BuildError(f"There is no pool {stage.pool!r}. {suggestion(stage.pool, self.store.pools)}")
        return self.keys.job(stage, self._passed_outputs)

    def _make(self, stage: Stage, attempt: Callable[[], Done]) -> None:
        if stage in self._failed:
            raise self._failed[stage]
        try:
            with _disk_faults("Cannot write to the store"):
                self._settle(attempt())
        except StageFailed:
            raise
        except BuildError as error:
            self._failed[stage] = StageFailed(f"{stage.name}: {error}")
            raise self._failed[stage] from None

    def _remake(self, stage: Stage) -> None:
        with self._lock(stage):
            self._make(stage, partial(self._keep_restore_or_run, stage, recovering=True))

    def _keep_restore_or_run(self, stage: Stage, recovering: bool = False) -> Done:
        job = self._job(stage)
        forced = "" if recovering else self.journal.forced(stage)

        def usable(record: Record | None) -> bool:
            if record is None or forced:
                return False
            return not recovering or not self.team.absent([blob for _, blob in leaves(record.outputs)])

        if (record := self.team.use(stage, job.key)) and usable(record):
            return self.done.get(stage) or Done(stage, "local", self.journal.why_kept(stage, job), record)
        if not forced and not recovering and (restored := self._from_remote(stage, job)):
            return restored
        reason = forced or (LOST if recovering else self.journal.why_missed(stage, job))
        self.team.require(job.stored)
        with self.store.lock(job.key):
            if (earlier := self.store.use(job.key, stage.pool)) and usable(earlier):
                return Done(stage, "local", "just made by another build or stage", earlier)
            done = self._run(stage, job, reason)
        if earlier and earlier.outputs != done.outputs and earlier.passed is None:
            self.listener.warn(f"{stage.name} is not deterministic: the same inputs gave different bytes.")
        self.team.publish(stage, done.record)
        return done

    def _from_remote(self, stage: Stage, job: Job) -> Done | None:
        if not (record := self.team.lookup(stage, job.key)):
            return None
        reason = self.journal.why_missed(stage, job)
        self.store.add(record, stage.pool)
        return Done(stage, "remote", reason, record)

    def _look_ahead(self, stages: Iterable[Stage]) -> None:
        """Asks for these records all at once, however few stages may run at a time."""
        for stage in stages:
            is_ready = not stage.after and all(map(self._is_settled, needs(stage, self.project.target)))
            if is_ready and not self.journal.forced(stage) and (remote := self.team.remote_for(stage)):
                with suppress(BuildError, OSError):
                    if not self.store.records.find(key := self._job(stage).key, stage.pool):
                        remote.expect(key)

    def _run(self, stage: Stage, job: Job, reason: str) -> Done:
        from ipubuild.engine.run.runner import Runner

        with self._lock(None):
            runner = self._runner = self._runner or Runner(
                self.store, self.keys, self.history.checkout, self.always
            )
        done = None
        with self._slots:
            self.listener.started(stage, reason)
            try:
                done = runner.run(stage, job, reason, partial(self.listener.progress, stage))
            finally:
                self.listener.finished(stage, done)
        return done

    def _settle(self, done: Done) -> None:
        stage = done.stage
        if done.outcome == "ran":
            self.store.count(stage.pool, runs=1)
        elif stage not in self.done:
            self.store.count(stage.pool, hits=1, saved_ms=round(1000 * done.record.seconds))
        self.journal.note(done)
        self.done[stage] = done
        self._mender.note(done)


@contextmanager
def _disk_faults(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"{doing}: {error}") from None
