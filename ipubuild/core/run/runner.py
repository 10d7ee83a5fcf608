"""Runs one stage, in its place outside the project, and gives a record only for a clean finish."""

import os
import shlex
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.events import Done, Listener
from ipubuild.core.key import facts
from ipubuild.core.key.history import STATEFUL
from ipubuild.core.key.resolver import Forerunner, Job, Workspace
from ipubuild.core.processes.supervisor import Setup
from ipubuild.core.run import (
    command_facts,
    foreground,
    function_facts,
    logs,
    memos,
    outside_facts,
)
from ipubuild.core.run.clock import UNSHIFTED, Watchdog
from ipubuild.core.run.commands import Commands
from ipubuild.core.run.environment import UMASK, variation
from ipubuild.core.run.figures import with_figures
from ipubuild.core.run.functions import Functions
from ipubuild.core.run.loan import Loan
from ipubuild.core.run.locks import Locks
from ipubuild.core.run.monitor import Monitor
from ipubuild.core.run.protocol import (
    Displaced,
    Inconclusive,
    Killed,
    Reads,
    Request,
    Result,
    Room,
)
from ipubuild.core.run.recorder import Recorder
from ipubuild.core.run.rooms import Reservation, Rooms
from ipubuild.core.run.scratch import Lender
from ipubuild.core.run.secrecy import Secrecy, Secrets
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.cache import Cache
from ipubuild.core.trace import tracer

MOST_STARTS = 5  # A start that fails for its state leaves none, so as a rule two are enough.


class _Run(NamedTuple):
    room: Room
    loan: Loan | None
    result: Result
    reads: Reads
    seconds: float
    secrecy: Secrecy


class Runner:
    def __init__(self, cache: Cache, workspace: Workspace, listener: Listener) -> None:
        store = cache.store
        self._store, self._workspace = store, workspace
        self._lender = Lender(store, workspace, listener)
        self._recorder = Recorder(cache, workspace)
        self._listener, self._is_closed = listener, False
        self._running: dict[Stage, Room] = {}
        self._debugged: list[Popen[bytes]] = []
        self._warned: dict[str, Stage] = {}  # By topic.
        self._variation = variation(workspace.environ)
        self._environ = environ = workspace.environ | self._variation["environment"]
        self._secrets = Secrets(workspace.project, environ)
        self._functions = Functions(workspace, environ, store.outside_folder())
        self._commands = Commands(workspace, environ, store.lease)
        self._rooms = Rooms(workspace)

    def expect(self, stage: Stage) -> None:
        """Has the server of commands start while the build prepares one."""
        if isinstance(stage.function, Command):
            self._commands.programs.start()

    @contextmanager
    def reserved(self, stage: Stage, job: Job, locks: Locks, may_mount: bool) -> Iterator[Reservation]:
        """Waits for what the stage must have to itself."""
        with ExitStack() as stack:
            shared = []
            if stage.exclusive:
                what = f"the resource {stage.exclusive}, which another stage holds"
                shared.append(stack.enter_context(locks.held(_resource(stage.exclusive), stage.name, what)))
            if stage.scratch_folder:
                what = "its scratch folder, which another stage is using"
                stack.enter_context(locks.in_store(f"scratch {self._lender.name(stage)}", stage.name, what))
            reservation = stack.enter_context(self._rooms.reserved(stage, job, locks, may_mount))
            yield reservation._replace(locks=[*shared, *reservation.locks])

    def run(self, stage: Stage, job: Job, reason: str, reservation: Reservation) -> Done:
        """Runs a stage that is `reserved`, and stores its record."""
        clock = self._variation["commands"]
        if not clock or stage.is_verdict or not isinstance(stage.function, Command):
            return self._run(stage, job, reason, reservation, {})
        try:
            return self._run(stage, job, reason, reservation, clock)
        except Displaced:
            raise
        except BuildError:
            return replace(self._run(stage, job, reason, reservation, {}), note=UNSHIFTED)

    def _run(
        self, stage: Stage, job: Job, reason: str, reservation: Reservation, clock: Mapping[str, str]
    ) -> Done:
        held = self._store.lease.size()
        try:
            for _ in range(MOST_STARTS):
                for each in job.forerunners:
                    if not self._lender.has_work_of(each):
                        self._catch_up(each, stage, reservation)
                if done := self._once(stage, job, reason, reservation, clock):
                    return done
                self._store.has_strays = True
            raise BuildError("It cannot use the work that the stages before it leave in its scratch folder.")
        except (BuildError, OSError):
            self._store.has_strays |= self._store.lease.size() != held
            raise

    def _catch_up(self, forerunner: Forerunner, follower: Stage, reservation: Reservation) -> None:
        """Runs a stage that has a result already, only for what it leaves in the scratch folder."""
        stage, job, key = forerunner
        self._store.has_strays = True
        self._listener.started(stage, f"{follower.name} needs its work in the scratch folder")
        try:
            with prefixed(stage.name), self._finished(stage, job, reservation, {}) as run:
                if run and run.loan:
                    run.loan.stands_for(key)
        finally:
            self._listener.finished(stage, None)

    def _once(
        self, stage: Stage, job: Job, reason: str, reservation: Reservation, clock: Mapping[str, str]
    ) -> Done | None:
        with self._finished(stage, job, reservation, clock) as run:
            if not run:
                return None
            room, loan, result, reads, seconds, secrecy = run
            found = reads.facts | (loan.inherited(reads.facts) if loan else {})
            found, harness = command_facts.split_harness(stage, job, found)
            job = facts.with_facts(job, found) if found else job
            record = self._recorder.record(stage, job, room, result, seconds, secrecy, harness)
            if loan:
                loan.stands_for(record.key)
            if reads.warning and self._warned.setdefault(reads.topic, stage) is stage:
                self._listener.warn(reads.warning)
            return Done(stage, "ran", reason, record, room.output(), result.note)

    @contextmanager
    def _finished(
        self, stage: Stage, job: Job, reservation: Reservation, clock: Mapping[str, str]
    ) -> Iterator[_Run | None]:
        """Runs it, and keeps its room meanwhile. With None it must start again, on other state."""
        if self._is_closed:
            raise Killed("The build was interrupted.")
        with (
            self._room(stage, reservation) as room,
            self._lender.lent(stage, job, room) if stage.scratch_folder else nullcontext() as loan,
            self._keeping_a_failure(stage, room),
        ):
            room.clock = clock
            yield (
                None if loan and loan.lacks_work else self._trusted(stage, job, room, loan, reservation.locks)
            )

    def _trusted(
        self, stage: Stage, job: Job, room: Room, loan: Loan | None, locks: list[int]
    ) -> _Run | None:
        """Runs it, and returns None if what an earlier run left may have misled it."""
        started, secrecy = time.monotonic(), Secrecy(stage, job, self._secrets)
        try:
            result = with_figures(stage, self._attempt(stage, job, room, locks, secrecy), room)
        except BuildError as error:
            if loan and room.ended and not isinstance(error, Inconclusive):
                with suppress(BuildError):
                    self._recorder.refuse_inconclusive(stage, room, Result({}, passed=False))
                    if not loan.note_failure(self._reads(stage, job, room, secrecy).facts, error):
                        return None
            raise
        seconds = time.monotonic() - started
        reads = self._reads(stage, job, room, secrecy)
        self._recorder.refuse_inconclusive(stage, room, result)
        if self._was_misled(stage, job, room, reads) or (loan and not loan.note(reads.facts, result)):
            return None
        return _Run(room, loan, result, reads, seconds, secrecy)

    def debug(self, stage: Stage, job: Job, profile: Path | None, reservation: Reservation) -> None:
        """Hands the terminal to a command's shell, or to a function. The scratch folder is a copy."""
        self._store.has_strays = True
        with self._room(stage, reservation) as room:
            if stage.scratch_folder:
                self._lender.copy(stage, job, room)
            terminal = {name: self._environ[name] for name in ["TERM"] if name in self._environ}
            environ = self._environ
            work: foreground.Shell | foreground.Function
            if isinstance(stage.function, Command):
                words, environment = self._commands.prepare(stage, job, room)
                shell = shutil.which(self._environ.get("SHELL", "")) or "/bin/sh"
                work = foreground.Shell(shell, terminal | environment, UMASK)
                self._listener.remark(
                    f"This shell is in a new folder for {stage.name}. Nothing is kept. Its command is:\n"
                    f"  {shlex.join(words)}"
                )
            else:
                request = self._request(stage.function, stage.split, job, room, {})
                work = foreground.Function(request, profile, self._functions.variables(stage))
                environ = terminal | self._functions.environment(stage)
            self._debugged.append(process := foreground.start(work, room, environ))
            if process.wait() and isinstance(work, foreground.Function):
                raise BuildError("It failed.")

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        for stage, room in () if was_closed else dict(self._running).items():
            with suppress(OSError):
                self._listener.interrupted(stage, logs.last_lines(room.kept_log()))
        for process in self._debugged:
            process.send_signal(signal.SIGHUP)
            process.wait()
        self._commands.close()
        self._functions.close()

    @contextmanager
    def _room(self, stage: Stage, reservation: Reservation) -> Iterator[Room]:
        with ExitStack() as stack:
            stack.callback(reservation.storage.clear)
            room = Room(reservation.storage.place, reservation.place, self._secrets.mask(stage))
            room.has_old_state = self._workspace.history.get(STATEFUL, stage.name) == _recipe(stage)
            room.has_old_state |= stage.trace != is_traced(stage)  # Nothing would show that it has.
            room.dates_now = room.has_old_state
            with prefixed("Cannot make its working folder", OSError):
                for folder in room.work, room.temporary:
                    folder.mkdir()
                    folder.chmod(0o777 & ~UMASK)
                room.log.touch()
            yield room

    @contextmanager
    def _keeping_a_failure(self, stage: Stage, room: Room) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            log = room.kept_log()
            if stage.pool != "candidate" and not self._is_closed:
                self._workspace.history.note_failure(stage.name, str(error), log)
            error.args = (f"{error}\n{logs.shown(log)}".rstrip(),)
            raise

    def _attempt(self, stage: Stage, job: Job, room: Room, locks: list[int], secrecy: Secrecy) -> Result:
        listener = self._listener
        watchdog = Watchdog(room, self._variation["patience"]) if room.clock else None
        monitor = Monitor(
            stage, room, partial(listener.printed, stage) if listener.is_live else None, watchdog
        )
        self._running[stage] = room
        # A promise that it reads only its inputs does not say whether it reads a base's or today's.
        is_guarded = bool(self._workspace.hasher.work_tree) and not stage.is_built_in and not tracer.absence()
        setup, lease = Setup(room.place, room.top, is_traced(stage) or is_guarded), self._store.lease
        try:
            if isinstance(stage.function, Command):
                return self._commands.run(stage, job, room, setup, locks, monitor)
            setup = setup._replace(ignored=[str(lease.disk.root), str(lease.outside)])
            private = secrecy.mask().values if stage.is_verdict else {}
            request = self._request(stage.function, stage.split, job, room, private)
            return self._functions.run(
                stage, job, room, request, setup, locks, partial(listener.progress, stage), monitor
            )
        finally:
            self._workspace.look_again()
            monitor.pass_on(is_last=True)
            del self._running[stage]

    def _request(
        self, function: str, split: bool, job: Job, room: Room, private: Mapping[str, str]
    ) -> Request:
        assert isinstance(job.inputs, Mapping)
        kept = {
            name: (
                manifest["memo"],
                None if self._workspace.history.always else memos.recall(self._store, manifest),
            )
            for name, manifest in job.memos.items()
        }
        return Request(function, job.inputs, split, self._store.lease, room.inside(), kept, private)

    def _reads(self, stage: Stage, job: Job, room: Room, secrecy: Secrecy) -> Reads:
        assert room.ended
        if found := room.ended.accesses:
            self._workspace.outside.refuse_work_tree(found)
        elif self._workspace.hasher.work_tree and not stage.is_built_in:
            return outside_facts.in_doubt(stage, "no tracer shows whether it read the base or the work tree")
        if not stage.trace:
            return Reads({})
        if not found:
            return outside_facts.untraced(stage, tracer.absence())
        if isinstance(stage.function, Command):
            reads = command_facts.reads(stage, job, room, found, self._workspace, secrecy.mask())
        else:
            reads = function_facts.reads(stage, job, room, found, self._workspace)
        return reads._replace(facts=reads.facts | facts.FROM_AN_EARLIER_RUN) if room.has_old_state else reads

    def _was_misled(self, stage: Stage, job: Job, room: Room, reads: Reads) -> bool:
        """Says whether a tool that keeps its work outside may have taken old inputs for unchanged ones.

        Either way, the inputs of such a stage are new from now on.
        """
        history, found = self._workspace.history, room.ended and room.ended.accesses
        is_misled = bool(
            found and job.folder and command_facts.compared_with_outside(found, job, room.inside().work)
        )
        if is_misled or (reads.keeps_state and (job.folder or job.stored)):
            history.set(STATEFUL, stage.name, _recipe(stage))
        return is_misled and not room.has_old_state


def is_traced(stage: Stage) -> bool:
    return stage.trace and not tracer.absence()


def _recipe(stage: Stage) -> str:
    """Stands for what a user edits to move a tool's state into `scratch`."""
    return digest_of(ascii([stage.function, stage.env, stage.scratch]).encode())


def _resource(name: str) -> int:
    """A device belongs to the machine, so its lock depends on no store and no TMPDIR."""
    path = Path("/tmp") / f"ipubuild-{digest_of(os.fsencode(name))[:16]}.lock"
    with prefixed(f"Cannot lock the resource {name}", OSError):
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o444)
        return os.open(path, os.O_RDONLY)
