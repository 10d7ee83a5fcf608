"""The process of `debug:T`, which has the build's terminal: a command's shell, or a function under pdb."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.processes import descendants, mounts
from ipubuild.core.processes.server import fork, python_command
from ipubuild.core.run.protocol import Request, Room


class Shell(NamedTuple):
    program: str
    environment: dict[str, str]
    umask: int


class Function(NamedTuple):
    request: Request
    profile: Path | None
    variables: tuple[Mapping[str, str], Sequence[str]] | None  # The arguments of `variables.lend`.


def start(work: Shell | Function, room: Room, environ: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """`work` goes by a file beside the folder, since the standard input is the user's."""
    (file := room.top / "work.pickle").write_bytes(pickle.dumps((work, room)))
    return subprocess.Popen(python_command(__name__, ["-u"], str(file)), env=environ)


def main(file: str) -> None:
    """Whatever the user starts in there ends with it, as a stage's processes do."""
    work, room = pickle.loads(Path(file).read_bytes())
    if room.top != room.place:
        mounts.mount([mounts.Mount(room.top, room.place)])
    os.chdir(room.inside().work)
    descendants.adopt_orphans()
    child = fork(lambda: _call(work) if isinstance(work, Function) else _open(work))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, lambda *_: os.kill(child, signal.SIGHUP))
    status = os.waitpid(child, 0)[1]
    descendants.send(signal.SIGTERM)
    descendants.kill_after(descendants.GRACE)
    sys.exit(status != 0)


def _open(work: Shell) -> None:
    os.umask(work.umask)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and its programs would too.
        signal.signal(number, signal.SIG_DFL)
    os.execve(work.program, [work.program], work.environment)


def _call(work: Function) -> None:
    import bdb
    import cProfile
    import pdb
    import traceback

    from ipubuild.core.run import variables, worker

    if work.variables:
        variables.lend(*work.variables)
    worker.enter(work.request.room)
    try:
        if work.profile:
            profile = cProfile.Profile()
            try:
                profile.runcall(worker.call, work.request)
            finally:
                profile.dump_stats(work.profile)
        elif (result := worker.call(work.request)).passed is not None:
            print(f"The verdict is a {'pass' if result.passed else 'failure'}. {result.summary}")
    except bdb.BdbQuit:
        pass
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        if not work.profile:
            pdb.post_mortem(error.__traceback__)
        sys.exit(1)
