"""Runs an outside program in a folder that holds only what its stage declared."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.declare import placeholders
from ipubuild.core.declare.scratch import Scratch
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import environment_of, is_inside
from ipubuild.core.globs import taking_in
from ipubuild.core.key import facts
from ipubuild.core.key.content import (
    FileContent,
    Resolved,
    blob_of,
    files_of,
    parents_of,
    write_folder,
)
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.working_folder import TOP
from ipubuild.core.processes.programs import Programs
from ipubuild.core.processes.supervisor import Ending, Setup
from ipubuild.core.run import command_facts, environment, toolchain
from ipubuild.core.run.environment import UMASK
from ipubuild.core.run.monitor import Monitor
from ipubuild.core.run.outputs import store_outputs
from ipubuild.core.run.protocol import Displaced, Inconclusive, Killed, Result, Room, Unwritten, ending
from ipubuild.core.run.writeback import SYNC_EVERY, writing_back
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.blobs import Blobs
from ipubuild.core.store.disk import remove
from ipubuild.core.store.lease import Lease

# What a shell exits with when its program was busy (EX_TEMPFAIL), timed out, could not start or was killed.
NO_VERDICT = {75, 124, 126, 127, *range(129, 256)}


class Commands:
    def __init__(self, workspace: Workspace, environ: Mapping[str, str], lease: Lease) -> None:
        self._root, self._environ, self._lease = workspace.root, environ, lease
        self.programs = Programs()

    def run(
        self, stage: Stage, job: Job, room: Room, setup: Setup, locks: Sequence[int], monitor: Monitor
    ) -> Result:
        assert isinstance(stage.function, Command)
        run, outputs, inside = stage.function.run, stage.function.outputs, room.inside()
        words, variables = self.prepare(stage, job, room)
        blobs = Blobs(self._lease, [room.work])
        setup = setup._replace(outputs=[str(inside.work / name) for name in outputs])

        def wait(connection: Connection) -> None:
            if not connection.poll(SYNC_EVERY):  # Most short commands are spared a thread.
                with writing_back([room.work / name for name in outputs], blobs):
                    monitor.wait(connection)

        with prefixed(f"Cannot start {words[0]}", (OSError, ValueError)):
            ended = self.programs.run(words, inside.work, variables, inside.log, UMASK, locks, wait, setup)
        if ended is None:
            raise Killed(f"`{shlex.join(run)}` was interrupted.")
        if ended.is_displaced:
            raise Displaced
        room.ended = ended
        if (code := ended.code) < 0:
            raise Killed(f"`{shlex.join(run)}` {ending(code)}.")
        if ended.unfinished:
            raise Killed(
                f"`{shlex.join(run)}` exited while {ended.unfinished}. Make it wait for that, or stop it."
            )
        hint = ""
        if code:
            hint = self._undeclared(stage, job, room, ended) + toolchain.advice(
                job.toolbox, room, self._environ
            )
        if code and (not stage.is_verdict or code in NO_VERDICT):
            meaning = ", which is no verdict" if stage.is_verdict else ""
            kind = Inconclusive if code in NO_VERDICT else BuildError
            raise kind(f"`{shlex.join(run)}` {ending(code)}{meaning}.{hint}")
        files = {} if code else _collect(outputs, room, blobs)
        if not stage.is_verdict:
            return Result(files)
        # The team gets the summary, and a script or an option may hold a token.
        failure = f"`{run[0]}` {ending(code)}.{hint}\n" if code else ""
        return Result(files, code == 0, (failure + room.output()).strip())

    def prepare(self, stage: Stage, job: Job, room: Room) -> tuple[list[str], dict[str, str]]:
        """Fills the working folder, and gives the words and the environment to run there."""
        inputs, function, inside = job.inputs, stage.function, room.inside()
        assert isinstance(function, Command) and isinstance(inputs, Mapping)
        toolbox, scratch = job.toolbox, stage.scratch_folder
        with prefixed(f"Cannot copy its inputs to {room.work}", OSError):
            files = _without_overlaps(inputs, scratch)
            if scratch:
                _clear_way([*function.outputs, *files], scratch, room)
            self._fill(files, job.environments, function.outputs, room, scratch)
            folders, homes = toolchain.search_path(toolbox, room), toolchain.homes_of_rust(toolbox, room)
        variables = {
            **environment.fixed(toolbox.program, inside.temporary, folders),
            **homes,
            **(environment.WITH_SCRATCH if scratch else {}),
            "PWD": str(inside.work),
            **room.clock,
            **environment.declared(stage, self._environ),
            **placeholders.filled(dict(function.environment), toolbox.named),
        }
        program, *words = placeholders.filled(list(function.run), toolbox.named)
        return [str(toolbox.program or program), *words], variables

    def close(self) -> None:
        self.programs.close()

    def _fill(
        self,
        files: Mapping[str, FileContent],
        environments: Sequence[str],
        outputs: Sequence[str],
        room: Room,
        scratch: Scratch | None,
    ) -> None:
        """The modes and the times are the same for everyone, whatever the build's own umask."""
        write_folder(files, room.work, Blobs(self._lease))
        for name in environments:
            (room.work / name).parent.mkdir(parents=True, exist_ok=True)
            (room.work / name).symlink_to(self._root / name)
        for output in outputs:
            _parent_of(output, room).mkdir(parents=True, exist_ok=True)
        usual, top = room.time, f"{room.work}/"

        def date(name: str) -> None:
            time = usual if room.dates_now else room.dates.get(name, usual)
            os.utime(top + name, ns=(time, time), follow_symlinks=False)

        for name, file in files.items():
            if (kind := blob_of(file).kind) not in ("link", "folder"):
                os.chmod(top + name, (0o777 if kind == "executable" else 0o666) & ~UMASK)  # noqa: PTH101
        for name in (*files, *environments):
            date(name)
        for folder, folders, _ in os.walk(room.work):
            name = folder[len(top) :] or TOP
            folders[:] = [] if scratch and name == scratch.folder else folders
            Path(folder).chmod(0o777 & ~UMASK)
            date(name)

    def _undeclared(self, stage: Stage, job: Job, room: Room, ended: Ending) -> str:
        """Names the project's files that the command sought or mentioned, but that it was not given."""
        words = {
            word.rstrip(".")
            for word in re.findall(r"[\w./+-]{1,200}", f"{stage.description()} {room.output()}")
        }
        folders = {Path(), *(Path(word).parent for word in words if is_inside(word))}
        paths = {folder / word for folder in folders if (room.work / folder).is_dir() for word in words}
        names = [
            str(path)
            for path in sorted(paths)
            if is_inside(str(path)) and (self._root / path).is_file() and not (room.work / path).exists()
        ]
        if ended.accesses:
            sought = command_facts.of_working_folder(ended.accesses, job, room)
            names += [name for name in facts.overlooked(sought, stage, self._root) if name not in names]
        if found := next(
            filter(None, (environment_of(self._root / name, self._root) for name in names)), None
        ):
            return f" The project has {found.relative_to(self._root)}, but tools does not list it."
        if excluded := list(filter(taking_in(stage.args["inputs"].exclude), names)):
            return f" The project has {', '.join(excluded[:5])}, but exclude leaves it out."
        return f" The project has {', '.join(names[:5])}, but inputs does not list it." if names else ""


def _collect(outputs: Sequence[str], room: Room, blobs: Blobs) -> dict[str, Blob]:
    for name in outputs:
        if not os.path.lexists(_parent_of(name, room) / Path(name).name):
            raise Unwritten(f"The command did not write its output {name}.")
    files = store_outputs(room.work, outputs, blobs)
    files_of(files)  # One output may lie behind another that is a link.
    return files


def _without_overlaps(inputs: Mapping[str, Resolved], scratch: Scratch | None) -> dict[str, FileContent]:
    """Its inputs and its needs' outputs as one folder, in which none may hide another."""
    own, needed = files_of(inputs["inputs"]), files_of(inputs["needs"])
    for files, others, which in (own, needed, "an input"), (needed, own, "a needed stage's output"):
        for name, file in files.items():
            # A stage that shares the folder may have its outputs there.
            is_inside_it = scratch and scratch.holds(name) and not (scratch.name and files is needed)
            if is_inside_it or (scratch and f"{scratch.folder}/".startswith(f"{name}/")):
                advice = "List it in exclude, or rename" if files is own else "Rename"
                raise BuildError(f"{name} is {which}, and overlaps the scratch folder. {advice} one of them.")
            is_hidden = blob_of(others.get(name, file)) != blob_of(file)
            if is_hidden or not others.keys().isdisjoint(parents_of(name)):
                raise BuildError(f"Its inputs and a needed stage's outputs overlap at {name}. Rename one.")
    return own | needed


def _clear_way(names: Iterable[str], scratch: Scratch, room: Room) -> None:
    """Removes what an earlier run left where outputs and inputs go, so that it cannot pass for them."""
    for name in names:
        if scratch.holds(name):
            remove(_parent_of(name, room) / Path(name).name)
        elif scratch.folder.startswith(f"{name}/"):
            remove(room.work / scratch.folder)
    (room.work / scratch.folder).mkdir(exist_ok=True)


def _parent_of(output: str, room: Room) -> Path:
    parent = Path(os.path.realpath((room.work / output).parent))
    if not parent.is_relative_to(room.work):
        raise BuildError(f"Its output {output} is behind a link that leads out of the stage's folder.")
    return parent
