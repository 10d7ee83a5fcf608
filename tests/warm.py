"""Forks doit and a build's servers from Pythons that have done the imports, since those take longest.

A fork has the folder, variables and streams that a new process would have. But it does not descend from its
caller, it has modules that a new one would lack, and it does not collect its garbage at exit. So a test of
limits, signals, imports, exit or what a process inherits is marked `new_processes`.
"""

import atexit
import ctypes
import functools
import gc
import hashlib
import importlib
import os
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from pathlib import Path

from ipubuild.core.processes import server

VARIABLE = "WARM_PYTHONS"  # The folder of their sockets. A traced function's server does not get it.
DOIT = "doit.__main__"
PROGRAMS = "ipubuild.core.processes.programs"
FORKSERVER = "ipubuild.core.run.forkserver"
READ_AT_START = re.compile(r"PYTHON(?!DONTWRITEBYTECODE|PATH)|LD_|LC_|LANG|TZ|\w+_NUM_THREADS")
_PR_SET_PDEATHSIG = 1
_status = 1


@contextmanager
def pythons(patch):
    """Two of each kind take turns, so that a build's hash seed is not that of the one before."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for kind in DOIT, PROGRAMS, FORKSERVER:
            command = [sys.executable, *["-u"] * (kind == FORKSERVER), __file__, kind]
            with socket.create_server(f"{folder}/{kind}", family=socket.AF_UNIX) as listener:
                streams = {"stdin": listener, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                for _ in range(2):
                    stack.callback(stack.enter_context(subprocess.Popen(command, **streams)).kill)
        patch.setenv(VARIABLE, folder)
        patch.setattr(server.Server, "control", _control)
        yield


def remembering(zig):
    """Has the processes of a test run do each of the toolchain's jobs once between them."""
    folder = Path(os.environ["IPUBUILD_TEST_KERNELS"])

    def remembered(arguments, files):
        if VARIABLE not in os.environ:
            return zig(arguments, files)
        file = folder / hashlib.sha256(ascii([arguments, sorted(files.items())]).encode()).hexdigest()
        if not file.exists():
            (new := file.with_suffix(f".{threading.get_native_id()}")).write_bytes(zig(arguments, files))
            new.replace(file)
        return file.read_bytes()

    return remembered


def run(command, *, cwd, env, stdout, stderr=None, text, timeout):
    """Stands in for `subprocess.run` of `python -m doit` or `ipubuild`, with its output piped as text."""
    if VARIABLE not in env:
        return subprocess.run(
            command, cwd=cwd, env=env, stdout=stdout, stderr=stderr, text=text, timeout=timeout
        )
    reading, writing = os.pipe()
    with os.fdopen(reading) as output:
        with os.fdopen(writing, "w"):
            doit = Fork(DOIT, command, cwd, env, [writing, writing if stderr == subprocess.STDOUT else 2])
        (timer := threading.Timer(timeout, os.kill, [doit.pid, signal.SIGKILL])).start()
        try:
            said = output.read()
            return subprocess.CompletedProcess(command, doit.wait(), said)
        finally:
            timer.cancel()


def _control(self, usual=server.Server.control):
    with self._lock:
        if self._theirs.fileno() >= 0 and VARIABLE in self._environ:
            command = server.python_command(self._module, self._flags, 3)
            with self._theirs, Path(os.devnull).open("w") as nowhere:
                descriptors = [nowhere.fileno(), 2, self._theirs.fileno()]
                self._process = Fork(self._module, command, self._folder, self._environ, descriptors)
    return usual(self)


class Fork:
    def __init__(self, kind, command, cwd, env, descriptors):
        """The process has `descriptors` as its 1, 2 and so on."""
        with socket.socket(socket.AF_UNIX) as channel, Path(os.devnull).open() as nothing:
            channel.connect(f"{env[VARIABLE]}/{kind}")
            socket.send_fds(channel, [b"."], [nothing.fileno(), *descriptors])
            self._waiter = Connection(channel.detach())
        umask = int(re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())[1], 8)
        self._waiter.send((list(map(os.fsdecode, command)), cwd, dict(env), umask))
        self.pid, self._status = self._waiter.recv(), None

    def wait(self):
        if self._status is None:
            with self._waiter:
                self._status = self._waiter.recv()
        return self._status


def main(kind):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    atexit.register(_exit)  # Before the imports, so that it runs after their handlers.
    channel = _accept_in_a_fork(kind)
    descriptors = socket.recv_fds(channel, 1, 4)[1]
    with Connection(channel.detach()) as caller:
        command, cwd, env, umask = caller.recv()
        if pid := os.fork():
            for each in descriptors:
                os.close(each)
            caller.send(pid)
            caller.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    for number, each in enumerate(descriptors):
        os.dup2(each, number)
        os.close(each)
    os.chdir(cwd)
    os.umask(umask)
    if kind == DOIT:
        _command_line(command, env)
    else:
        os.setsid()
        _adopt(command, env, command[command.index("-c") + 2 :])
        _preload(kind).main(3)


def _accept_in_a_fork(kind):
    """Returns once for each caller."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=0)
    while True:
        channel = listener.accept()[0]
        _preload(kind)
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.detach()
            return channel
        channel.close()


@functools.cache
def _preload(kind):
    sys.argv[0] = "__main__.py"  # doit takes its name from this.
    module = importlib.import_module(kind)
    if kind == DOIT:
        for name in _modules("ipubuild"):
            importlib.import_module(name)
    elif kind == FORKSERVER:
        sys.path.append(str(Path(server.__file__).parents[3]))  # As in `python_command`.
        module.preload(module.WORKER, *_modules("ipubuild.ipu.stages"))
    if kind != PROGRAMS:
        toolchain = importlib.import_module("ipubuild.ipu.kernels.toolchain")
        toolchain.zig = remembering(toolchain.zig)
    gc.freeze()
    return module


def _modules(package):
    return [
        each.name for each in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    ]


def _adopt(command, env, path):
    """Takes on the variables and the path, or becomes a new Python if it is too late for them."""
    differing = {name for name, _ in env.items() ^ os.environ.items()}
    if any(map(READ_AT_START.match, differing)) or any(map(_hides_a_module, set(path) - set(sys.path))):
        os.execve(command[0], command, env)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:] = path
    sys.dont_write_bytecode = bool(env.get("PYTHONDONTWRITEBYTECODE"))
    tempfile.tempdir = None


def _hides_a_module(folder):
    names = {path.name.partition(".")[0] for path in Path(folder).glob("*")} & sys.modules.keys()
    return any(
        PathFinder.find_spec(name, [folder]) not in (None, sys.modules[name].__spec__) for name in names
    )


def _command_line(command, env):
    global _status
    from ipubuild import cli
    from ipubuild.core.plugin import snapshot

    is_doit = command[1:3] == ["-m", "doit"]
    first = Path.cwd() if is_doit else Path(command[0]).parent
    installed = [folder for folder in sys.path[1:] if folder not in _python_path(os.environ)]
    _adopt(command, env, [str(first), *_python_path(env), *installed])
    sys.argv[:] = [sys.argv[0], *command[3:]] if is_doit else command
    snapshot._LOADED = time.time_ns()
    server.Server.control = _control
    try:
        sys.exit(_preload(DOIT).main() if is_doit else cli.main())
    except SystemExit as ending:
        _status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise


def _exit():
    """Undoing all the imports would take long."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(_status)


def _python_path(env):
    return [str(Path(folder).absolute()) for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]


if __name__ == "__main__":
    main(sys.argv[1])
