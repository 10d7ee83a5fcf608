"""The process of `debug:T`, which has the build's terminal: a command's shell, or a function under pdb."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.processes import descendants
from ipubuild.core.processes.programs import FOLDER_DESCRIPTOR
from ipubuild.core.processes.server import fork, python_command
from ipubuild.core.run.protocol import Request


class Shell(NamedTuple):
    program: str
    environment: dict[str, str]
    umask: int


class Function(NamedTuple):
    request: Request
    profile: Path | None


def start(work: Shell | Function, folder: Path, environ: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """`work` goes by a file beside the folder, since the standard input is the user's."""
    (file := folder.with_name("work.pickle")).write_bytes(pickle.dumps(work))
    return subprocess.Popen(python_command(__name__, ["-u"], str(file)), cwd=folder, env=environ)


def main(file: str) -> None:
    """Whatever the user starts in there ends with it, as a stage's processes do."""
    work = pickle.loads(Path(file).read_bytes())
    descendants.adopt_orphans()
    child = fork(lambda: _call(work) if isinstance(work, Function) else _open(work))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, lambda *_: os.kill(child, signal.SIGHUP))
    status = os.waitpid(child, 0)[1]
    descendants.send(signal.SIGTERM)
    descendants.kill_after(descendants.GRACE)
    sys.exit(status != 0)


def _open(work: Shell) -> None:
    os.dup2(os.open(".", os.O_RDONLY), FOLDER_DESCRIPTOR)
    os.umask(work.umask)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and its programs would too.
        signal.signal(number, signal.SIG_DFL)
    os.execve(work.program, [work.program], work.environment)


def _call(work: Function) -> None:
    import bdb
    import cProfile
    import pdb
    import traceback

    from ipubuild.core.run import worker

    os.environ["TMPDIR"] = str(work.request.room.temporary)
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
