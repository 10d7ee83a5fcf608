"""Runs an outside program in a folder that holds only what its stage declared."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ipubuild.engine.content import Given, Resolved, files_of, store_file, store_folder, write_folder
from ipubuild.engine.declare.stage import Command, Stage
from ipubuild.engine.environment import variation
from ipubuild.engine.run.protocol import Killed, Result, Room, ending, rss_bytes
from ipubuild.errors import BuildError
from ipubuild.files import is_inside
from ipubuild.store.blob import Blob, inline_blob
from ipubuild.store.blobs import Blobs

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
CANNOT_RUN = (126, 127)  # What a shell exits with when it could not start a program.


class Commands:
    def __init__(self, root: Path, environ: Mapping[str, str], blobs: Blobs) -> None:
        self._root = root
        self._environ = environ
        self._blobs = blobs
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, stage: Stage, inputs: Mapping[str, Resolved], room: Room, locks: Sequence[int]) -> Result:
        """The process shares `locks`, so they stay held if it outlives a killed build."""
        assert isinstance(stage.function, Command) and isinstance(inputs["program"], Given)
        run, outputs = stage.function.run, stage.function.outputs
        both = {**files_of(inputs["inputs"]), **files_of(inputs["needs"])}
        write_folder(both, room.work, self._blobs)
        for output in outputs:
            (room.work / output).parent.mkdir(parents=True, exist_ok=True)
        program = inputs["program"].value
        environment = {
            "PATH": f"{program.parent}:{SYSTEM_PATH}" if program else SYSTEM_PATH,
            "HOME": str(room.temporary),
            "TMPDIR": str(room.temporary),
            **variation(self._environ)["commands"],
            **{name: self._environ[name] for name in stage.env if name in self._environ},
            **stage.function.environment,
        }
        code, peak = self._wait([str(program or run[0]), *run[1:]], environment, room, locks)
        is_verdict = stage.pool == "verdict"
        if code < 0:
            raise Killed(f"`{shlex.join(run)}` {ending(code)}.")
        if code and (not is_verdict or code in CANNOT_RUN):
            raise BuildError(f"`{shlex.join(run)}` {ending(code)}.{self._undeclared(run, room)}")
        files = {} if code else self._collect(outputs, room)
        if not is_verdict:
            return Result(files, peak)
        failure = f"`{shlex.join(run)}` {ending(code)}.{self._undeclared(run, room)}\n" if code else ""
        return Result(files, peak, code == 0, (failure + room.output()).strip())

    def close(self) -> None:
        for process in list(self._running):
            process.kill()

    def _wait(
        self, arguments: list[str], environment: dict[str, str], room: Room, locks: Sequence[int]
    ) -> tuple[int, int]:
        try:
            with room.log.open("ab") as log:
                process = subprocess.Popen(
                    arguments,
                    cwd=room.work,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=locks,
                )
        except (OSError, ValueError) as error:
            raise BuildError(f"Cannot start {arguments[0]}: {error}") from None
        self._running.add(process)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        self._running.discard(process)
        return process.returncode, rss_bytes(usage.ru_maxrss)

    def _collect(self, outputs: Sequence[str], room: Room) -> dict[str, Blob]:
        files = {}
        for name in outputs:
            path = room.work / name
            if not path.exists():
                raise BuildError(f"The command did not write its output {name}.")
            if not path.is_dir():
                files[name] = store_file(path, self._blobs)
            elif held := store_folder(path, self._blobs):
                files |= {f"{name}/{inner}": blob for inner, blob in held.items()}
            else:
                files[name] = inline_blob(b"", "folder")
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
