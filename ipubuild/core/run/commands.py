"""Runs an outside program in a folder that holds only what its stage declared."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_inside
from ipubuild.core.key.content import (
    FileContent,
    Given,
    Resolved,
    blob_of,
    files_of,
    parents_of,
    write_folder,
)
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.processes import strace
from ipubuild.core.processes.programs import FOLDER, Programs
from ipubuild.core.run.environment import variation
from ipubuild.core.run.monitor import Monitor
from ipubuild.core.run.outputs import store_outputs
from ipubuild.core.run.protocol import Inconclusive, Killed, Result, Room, ending
from ipubuild.core.run.tracing import Tracing, untraced
from ipubuild.core.run.writeback import writing_back
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import Blobs

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# What a shell exits with when its program was busy (EX_TEMPFAIL), timed out, could not start or was killed.
NO_VERDICT = {75, 124, 126, 127, *range(129, 256)}
UMASK = 0o022


class Commands:
    def __init__(self, workspace: Workspace, environ: Mapping[str, str], blobs: Blobs) -> None:
        self._workspace, self._root = workspace, workspace.root
        self._environ = environ
        self._blobs = blobs
        self._programs = Programs()

    def run(self, stage: Stage, job: Job, room: Room, locks: Sequence[int], monitor: Monitor) -> Result:
        assert isinstance(stage.function, Command)
        run, outputs = stage.function.run, stage.function.outputs
        tracer, fault = self._workspace.outside.strace if stage.is_traced else ("", "")
        tracing = Tracing(stage, job, room, self._workspace) if tracer else None
        words, environment = self.prepare(stage, job, room)
        if tracing:
            tracing.begin()
        with (
            writing_back([room.work / name for name in outputs], self._blobs),
            prefixed(f"Cannot start {words[0]}", (OSError, ValueError)),
        ):
            before = strace.command(tracer, room.trace) if tracer else []
            ended = self._programs.run(
                [*before, *words], room.work, environment, room.log, UMASK, locks, monitor.wait
            )
            calls, doubt = strace.read(room.trace) if tracer and ended else ([], "")
        if ended is None:
            raise Killed(f"`{shlex.join(run)}` was interrupted.")
        code, peak = ended
        if code < 0:
            raise Killed(f"`{shlex.join(run)}` {ending(code)}.")
        if tracer and code and not (calls and calls[0].has_succeeded):  # The status is strace's own.
            raise BuildError(f"Cannot start {words[0]}.")
        if code and doubt:  # Once strace has gone, no file can be opened.
            raise Inconclusive(f"`{shlex.join(run)}` {ending(code)}, perhaps because strace failed: {doubt}.")
        if code and (not stage.is_verdict or code in NO_VERDICT):
            meaning = ", which is no verdict" if stage.is_verdict else ""
            kind = Inconclusive if code in NO_VERDICT else BuildError
            raise kind(f"`{shlex.join(run)}` {ending(code)}{meaning}.{self._undeclared(run, room)}")
        reads = tracing.reads(calls, doubt) if tracing else untraced(stage, job, fault) if fault else None
        files = {} if code else self._collect(outputs, room)
        if not stage.is_verdict:
            return Result(files, peak, reads=reads)
        failure = f"`{shlex.join(run)}` {ending(code)}.{self._undeclared(run, room)}\n" if code else ""
        return Result(files, peak, code == 0, (failure + room.output()).strip(), reads=reads)

    def prepare(self, stage: Stage, job: Job, room: Room) -> tuple[list[str], dict[str, str]]:
        """Fills the working folder, and gives the words and the environment to run there."""
        inputs, function = job.inputs, stage.function
        assert (
            isinstance(function, Command)
            and isinstance(inputs, Mapping)
            and isinstance(inputs["program"], Given)
        )
        with prefixed(f"Cannot copy its inputs to {room.work}", OSError):
            self._fill(_without_overlaps(inputs, stage.scratch), function.outputs, room)
        program = inputs["program"].value
        environment = {
            "PATH": f"{program.parent}:{SYSTEM_PATH}" if program else SYSTEM_PATH,
            "HOME": str(room.temporary),
            "TMPDIR": str(room.temporary),
            "PWD": FOLDER,
            **variation(self._environ)["commands"],
            **{name: self._environ[name] for name in (*stage.env, *stage.secrets) if name in self._environ},
            **function.environment,
        }
        return [str(program or function.run[0]), *function.run[1:]], environment

    def close(self) -> None:
        self._programs.close()

    def _fill(self, files: Mapping[str, FileContent], outputs: Sequence[str], room: Room) -> None:
        """The modes are the same for everyone, whatever the build's own umask."""
        write_folder(files, room.work, self._blobs)
        for output in outputs:
            _parent_of(output, room).mkdir(parents=True, exist_ok=True)
        room.temporary.chmod(0o777 & ~UMASK)
        for folder, _, _ in os.walk(room.work):
            Path(folder).chmod(0o777 & ~UMASK)
        for name, file in files.items():
            if (kind := blob_of(file).kind) not in ("link", "folder"):
                os.chmod(f"{room.work}/{name}", (0o777 if kind == "executable" else 0o666) & ~UMASK)  # noqa: PTH101

    def _collect(self, outputs: Sequence[str], room: Room) -> dict[str, Blob]:
        for name in outputs:
            if not os.path.lexists(_parent_of(name, room) / Path(name).name):
                raise BuildError(f"The command did not write its output {name}.")
        files = store_outputs(room.work, outputs, self._blobs)
        files_of(files)  # One output may lie behind another that is a link.
        return files

    def _undeclared(self, run: Sequence[str], room: Room) -> str:
        """Names the project's files that the command or its output mention, but that it was not given."""
        words = {word.rstrip(".") for word in re.findall(r"[\w./+-]{1,200}", " ".join([*run, room.output()]))}
        folders = {Path(), *(Path(word).parent for word in words if is_inside(word))}
        paths = {folder / word for folder in folders if (room.work / folder).is_dir() for word in words}
        names = [
            str(path)
            for path in sorted(paths)
            if is_inside(str(path)) and (self._root / path).is_file() and not (room.work / path).exists()
        ]
        return f" The project has {', '.join(names[:5])}, but inputs does not list it." if names else ""


def _without_overlaps(inputs: Mapping[str, Resolved], scratch: str | None) -> dict[str, FileContent]:
    """Its inputs and its needs' outputs as one folder, in which none may hide another."""
    own, needed = files_of(inputs["inputs"]), files_of(inputs["needs"])
    for files, others, which in (own, needed, "an input"), (needed, own, "a needed stage's output"):
        for name, file in files.items():
            if name.partition("/")[0] == scratch:
                raise BuildError(f"{name} is {which}, and overlaps the scratch folder. Rename one of them.")
            is_hidden = blob_of(others.get(name, file)) != blob_of(file)
            if is_hidden or not others.keys().isdisjoint(parents_of(name)):
                raise BuildError(f"Its inputs and a needed stage's outputs overlap at {name}. Rename one.")
    return own | needed


def _parent_of(output: str, room: Room) -> Path:
    parent = Path(os.path.realpath((room.work / output).parent))
    if not any(folder and parent.is_relative_to(folder) for folder in (room.work, room.scratch)):
        raise BuildError(f"Its output {output} is behind a link that leads out of the stage's folder.")
    return parent
