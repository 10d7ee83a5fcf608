"""One build, as tasks see it: they ask for results and deliveries, and the loop settles the stages."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Family, Node, Stage, verdicts_among
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import Members, Visit, distinct, mentioned, walk
from ipubuild.core.engine import loop
from ipubuild.core.engine.deliver import Delivery
from ipubuild.core.engine.lookup import Lookup
from ipubuild.core.engine.policy import BUILD, UP_TO_DATE, Fetch, Policy
from ipubuild.core.engine.standing import Saved, Standing, saved_form
from ipubuild.core.engine.states import State, Unsettled
from ipubuild.core.engine.steps import Steps
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.events import Done, Listener, StageFailed
from ipubuild.core.key.content import Resolved
from ipubuild.core.key.history import History
from ipubuild.core.key.resolver import Job, Workspace, resolve
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blob import Tree
from ipubuild.core.store.blobs import MissingBlob
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.disk import unique_name

if TYPE_CHECKING:
    from ipubuild.core.engine.explain import Forecast
    from ipubuild.core.engine.launch import Launcher
    from ipubuild.core.engine.remote_execution import Cluster, Order

T = TypeVar("T")


class Engine:
    """Any thread may call it. It settles each Stage object once, unless it is told to look again."""

    def __init__(self, project: Project, cache: Cache, listener: Listener, jobs: int, always: bool) -> None:
        self.cluster: Cluster | None = None  # If it is set before any stage runs, shared commands run there.
        self.history = History(cache.store, project.root, always)
        self.workspace = Workspace(project, self.history, cache.folder, cache.policy)
        self._cache, self._store, self._listener = cache, cache.store, listener
        self._lookup, self._locks = Lookup(cache, self.workspace), Locks(cache.store, listener)
        self._new_steps = partial(Steps, self._lookup, listener, self._locks, self._launcher, jobs)
        self._steps = self._new_steps()
        self._states = self._steps.states
        self._launching: Launcher | None = None
        self._is_closed, self._mutex = False, threading.Lock()

    def settle(self, value: Any, policy: Policy = BUILD) -> list[Node]:
        """Settles all that an input needs, and returns what the policy left. It fetches no result's blobs."""
        return list(loop.settle(self._steps, value, policy))

    def graph(self, value: Any, *, across_targets: bool = True) -> list[Visit]:
        """Returns all that an input needs, with the members of families as far as they are known."""
        return distinct(walk(value, self._steps.outputs_of if across_targets else None, self._states.members))

    def ensure(self, stage: Stage) -> Done:
        return self._states.result(stage) or loop.use(self._steps, stage, partial(self._states.done, stage))

    def keep(self, stage: Stage) -> Done | None:
        """Returns a stage's result if the local store has it. A build would otherwise `ensure` it."""
        try:
            self._steps.take(stage, UP_TO_DATE)  # As a rule, doit has settled its needs.
        except Unsettled:
            self.settle(stage, UP_TO_DATE)
        except StageFailed:
            return None
        if (done := self._states.result(stage)) and self._states.adopt(stage):
            self._steps.announce(done)
        return done

    def members(self, family: Family) -> Members:
        """Settles the stage that lists a family's members, and returns them, unsettled."""

        def listed() -> Members:
            try:
                self._steps.take(family, BUILD)
            except Unsettled:
                if self._states.members(family) is None:
                    raise
            if (members := self._states.members(family)) is None:
                raise Unsettled
            self._steps.prefetch(list(members.values()))
            return members

        return loop.use(self._steps, family.over, listed)

    def resolve(self, value: Any) -> Job:
        """Returns an input's content, by digest."""
        return loop.use(self._steps, value, partial(self._resolved, value))

    def read(self, value: Any, reader: Callable[[Resolved], T]) -> T:
        """Calls `reader` with an input whose blobs are in the store, and again if it finds one damaged."""

        def attempt() -> T:
            self._cache.require((job := self._resolved(value)).stored)
            return reader(job.inputs)

        return loop.use(self._steps, value, attempt)

    def load(self, value: Any, annotation: type[T]) -> T:
        """Decodes any input, such as a stage or one of its outputs. A Path lasts until the cache closes."""
        from ipubuild.core.run.values import load

        def decode(inputs: Resolved) -> T:
            folder = self._store.disk.folder(self._store.lease.folder / unique_name())
            return cast(T, load(inputs, annotation, self._store.blobs, folder, ""))

        return self.read(value, decode)

    def debug(self, stage: Stage, profile: Path | None) -> None:
        """Settles what a stage needs, and runs it with the terminal. Nothing is kept."""

        def sound() -> Job:
            self._cache.require((job := self._steps.job(stage)).stored)
            # A function's own process could not have a damaged blob made again.
            if damaged := [blob.digest for blob in job.stored if not self._store.blobs.is_sound(blob)]:
                raise MissingBlob(*damaged)
            return job

        with prefixed(stage.name):
            self._launcher().debug(stage, loop.use(self._steps, stage.args, sound), profile)

    def serve(self, order: "Order") -> Done:
        """Finds or runs a stage for another machine's build."""
        from ipubuild.core.engine.remote_execution import accepted

        return self._steps.find_or_run(order.stage, accepted(order, self.workspace), order.is_lost)

    def delivery(self, target: Target) -> Delivery:
        """Settles a target, and returns what build/T/ should hold."""
        return loop.use(self._steps, (), partial(self._delivery, target))

    def deliver(self, target: Target, due: Delivery | None = None) -> list[str]:
        """Brings build/T/ up to date, and returns the names of the files that it wrote.

        `due` is what `delivery` has just given. It is worked out again if any result was ever withdrawn.
        """
        written: dict[str, None] = {}

        def write() -> None:
            self._require_withdrawn()
            delivery = due if due and not self.withdrawals() else self._delivery(target)
            names = delivery.update(self._cache, self._locks, self._listener.warn)
            written.update(dict.fromkeys(names))

        with prefixed(f"Cannot write build/{target.name}", (OSError, UnicodeError)):
            loop.use(self._steps, (), write)
        return list(written)

    def forecast(self, fetch: Fetch = "records") -> "Forecast":
        from ipubuild.core.engine.explain import Forecast

        return Forecast(self._new_steps(), self._lookup, fetch)

    def consult_team(self) -> str:
        """From now on, uses nothing that was revoked, nor a verdict if the remote has a newer one.

        It returns why the remote could not be asked, if it could not.
        """
        with self._mutex:
            if (remote := self._cache.remote) and not self._lookup.doubts_passes:
                self._lookup.doubts_passes = True
                self._states.withdraw(lambda done: done.outcome == "local" and done.record.passed is True)
        return remote.contact() if remote else ""

    def withdrawals(self) -> int:
        """Counts the times that a result in use was revoked, or made again with other bytes."""
        return self._states.withdrawals()

    def settle_withdrawn(self) -> None:
        """Settles again all that a withdrawal has reached, and fails if a verdict among it now does."""
        loop.use(self._steps, (), self._require_withdrawn)

    def reopen_outdated(self) -> None:
        """Looks at every result's inputs afresh. One whose key has changed is settled again if asked for."""
        self.workspace.look_afresh()
        self._states.reopen({done.stage for done in self.results().values() if self._steps.is_outdated(done)})

    def is_all_kept(self) -> bool:
        """Whether the next build would keep every result, and warn of none."""
        return all(map(self._steps.is_kept, self.results().values()))

    def take_as_read(self, unedited: Saved) -> Standing:
        """Lets these stages stand, unless other commands have touched them. Settle no stage before it."""
        untouched = {
            name: saved for name, saved in unedited.items() if self.history.is_at(name, saved[0]["key"])
        }
        self._states.standing = Standing(untouched)
        return self._states.standing

    def unread(self) -> Saved:
        """Returns the standing stages that the build has had no cause to settle."""
        return self._states.standing.saved(but=self._states)

    def as_saved(self) -> Saved:
        """Returns all the stages of the build, for a snapshot."""
        return {**self.unread(), **{stage.name: saved_form(done) for stage, done in self.results().items()}}

    def seconds(self, stage: Stage) -> float:
        return self._steps.seconds(stage)

    def results(self) -> dict[Stage, Done]:
        entries = self._states.entries().values()
        standing = (State.FOUND, State.DONE, State.LOST)
        return {done.stage: done for state, done, _, _ in entries if done and state in standing}

    def failures(self) -> dict[Node, StageFailed]:
        return {node: entry.error for node, entry in self._states.entries().items() if entry.error}

    def close(self) -> None:
        """Ends the stages that are running, and starts no more."""
        with self._mutex:
            self._is_closed = True
        self._locks.close()
        if self._launching:
            self._launching.close()
        self.history.save()

    def _require_withdrawn(self) -> None:
        """Asks for the verdicts first, so that nothing else is built on bytes that one of them rejects."""
        nodes = list(self._states.withdrawn)
        for group in verdicts_among(nodes), nodes:
            if pending := [node for node in group if node not in self._states]:
                raise Unsettled(*pending)
            for node in group:
                self._states.outputs(node)

    def _resolved(self, value: Any) -> Job:
        return resolve(value, self.workspace, partial(self._states.outputs, passed=False))

    def _delivery(self, target: Target) -> Delivery:
        states, standing = self._states, self._states.standing

        def outputs(node: Node) -> Tree:
            return (node not in states and standing.outputs(node)) or states.outputs(node)

        nodes = mentioned(target.outputs, self._steps.outputs_of)
        if pending := [node for node in nodes if node not in standing and node not in states]:
            raise Unsettled(*pending)
        return Delivery(target, self.workspace, outputs)

    def _launcher(self) -> "Launcher":
        """Makes it on first use, so that a no-op imports nothing that runs stages."""
        from ipubuild.core.engine.launch import Launcher

        jobs = self._steps.jobs
        with self._mutex:
            if self._is_closed:
                raise BuildError("The build was interrupted.")
            if not self._launching:
                self._launching = Launcher(self._lookup, self._listener, self._locks, jobs, self.cluster)
            return self._launching
