"""Runs one stage, in a temporary folder, and gives a record only for a clean finish."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ipubuild.engine.declare.stage import Command, Stage
from ipubuild.engine.environment import variation
from ipubuild.engine.events import Done
from ipubuild.engine.key.resolver import Job, Workspace
from ipubuild.engine.run import memos
from ipubuild.engine.run.commands import Commands
from ipubuild.engine.run.functions import Functions
from ipubuild.engine.run.protocol import Killed, Progress, Request, Result, Room
from ipubuild.errors import BuildError
from ipubuild.files import locked
from ipubuild.store.blob import digest_of, leaves
from ipubuild.store.disk import remove, size_of_folder, unique_name
from ipubuild.store.records import Record
from ipubuild.store.store import Store


class Runner:
    def __init__(self, store: Store, workspace: Workspace, from_nothing: bool) -> None:
        """With `from_nothing`, stages find their memos and scratch folders empty."""
        self._store, self._workspace, self._from_nothing = store, workspace, from_nothing
        self._is_closed = False
        environ = workspace.environ | variation(workspace.environ)["environment"]
        self._functions = Functions(workspace.root, environ, store.lease.folder)
        self._commands = Commands(workspace.root, environ, store.blobs)

    def run(self, stage: Stage, job: Job, reason: str, progress: Progress) -> Done:
        """Runs the stage, and stores its record."""
        if self._is_closed:
            raise Killed("The build was interrupted.")
        held = self._store.lease.size()
        try:
            return self._run(stage, job, reason, progress)
        except (BuildError, OSError):
            self._store.has_strays |= self._store.lease.size() != held
            raise

    def close(self) -> None:
        self._is_closed = True
        self._commands.close()
        self._functions.close()

    def _run(self, stage: Stage, job: Job, reason: str, progress: Progress) -> Done:
        with ExitStack() as stack:
            room = Room(stack.enter_context(self._store.temporary_folder()))
            for folder in room.work, room.temporary:
                self._store.disk.folder(folder)
            room.log.touch()
            locks = [stack.enter_context(_resource(stage.exclusive))] if stage.exclusive else []
            if stage.scratch:
                (room.work / stage.scratch).symlink_to(stack.enter_context(self._scratch(stage)))
            started = time.monotonic()
            try:
                result = self._attempt(stage, job, room, locks, progress)
            except BuildError as error:
                error.args = (f"{error}\n{room.output()}".rstrip(),)
                raise
            self._check(stage, job, result)
            record = Record(
                job.key,
                job.manifest,
                result.outputs,
                stage.name,
                created=time.time(),
                seconds=round(time.monotonic() - started, 3),
                peak_rss=result.peak_rss,
                shared=stage.shared,
                passed=result.passed,
                summary=result.summary,
            )
            for name, blob in result.memos.items():
                memos.keep(self._store, job.memos[name], blob)
            self._store.add(record, stage.pool)
            return Done(stage, "ran", reason, record, room.output(), result.note)

    def _attempt(self, stage: Stage, job: Job, room: Room, locks: list[int], progress: Progress) -> Result:
        assert isinstance(job.inputs, Mapping)
        if isinstance(stage.function, Command):
            return self._commands.run(stage, job.inputs, room, locks)
        allowed = [self._store.disk.root, *job.readable, *job.tools, *(local.path for local in job.files)]
        kept = {
            name: (manifest["memo"], None if self._from_nothing else memos.recall(self._store, manifest))
            for name, manifest in job.memos.items()
        }
        lease = self._store.lease
        request = Request(stage.function, job.inputs, stage.split, lease, room, allowed, job.folders, kept)
        return self._functions.run(request, job.sources, progress)

    def _check(self, stage: Stage, job: Job, result: Result) -> None:
        if (result.passed is not None) != (stage.pool == "verdict"):
            raise BuildError('A stage has pool="verdict" if, and only if, it returns a Verdict.')
        for name, blob in leaves(result.outputs):
            if not self._store.blobs.has(blob):
                raise BuildError(f"Its output {name} names a blob that is not in the store.")
        # A command was given checked copies of its files. All else was read where it lies.
        hasher = self._workspace.hasher
        files = [] if isinstance(stage.function, Command) else job.files
        changed = [local.path for local in files if hasher.file(local.path) != local]
        changed += [path for path, files in job.tools.items() if hasher.tool(path)[1] != files]
        if changed:
            name = hasher.shown(changed[0])
            raise BuildError(f"{name} changed while it ran, so nothing was kept. Build again.")

    @contextmanager
    def _scratch(self, stage: Stage) -> Iterator[Path]:
        """A folder that lasts from run to run, unless a run was cut short and may have left it broken.

        A new one has a new name, as the command of a killed build may still be writing to the old.
        """
        name = digest_of(f"{self._workspace.history.checkout} {stage.name}".encode())
        top = self._store.disk.root / "scratch" / name
        self._store.lease.hold([name])
        with self._store.lock(f"scratch {name}"):
            idle = top / "idle"  # Between runs, a link to the folder.
            is_kept = idle.is_symlink() and not self._from_nothing
            files = self._store.disk.folder(top / (idle.readlink() if is_kept else unique_name()))
            for other in set(top.iterdir()) - {files}:
                remove(other)
            before = size_of_folder(files)
            try:
                yield files
            except BuildError as error:
                if not isinstance(error, Killed):
                    idle.symlink_to(files.name)
                raise
            idle.symlink_to(files.name)
            self._store.count("scratch", size=size_of_folder(files) - before)


def _resource(name: str) -> AbstractContextManager[int]:
    """A device belongs to the machine, so its lock depends on no store and no TMPDIR."""
    path = Path("/tmp") / f"ipubuild-{digest_of(name.encode())[:16]}.lock"
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    return locked(os.open(path, os.O_RDONLY))
