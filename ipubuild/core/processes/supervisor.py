"""Watches over one child, and traces it. When it ends, or the build asks or dies, its descendants end too."""

import os
import pickle
import select
import signal
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ipubuild.core import threads
from ipubuild.core.processes import descendants, usage
from ipubuild.core.processes.mounts import Mount, mount
from ipubuild.core.processes.server import fork
from ipubuild.core.trace import seccomp
from ipubuild.core.trace.accesses import Accesses
from ipubuild.core.trace.tracer import Tracer, filter_and_call

LINGER = 0.1  # Seconds in which what a finished child left behind, such as a `tee`, may end by itself.
SAMPLE_EVERY = 0.25  # Seconds between looks at the memory of processes that run side by side.
_MESSAGE = 1 << 16
_STOPPING = signal.SIGTERM, signal.SIGHUP, signal.SIGINT


class Setup(NamedTuple):
    place: Path = Path()
    storage: Path = Path()  # If it is not the place itself, it is mounted there.
    is_traced: bool = False
    ignored: Sequence[str] = ()  # Folders that the tracer need not look into.
    outputs: Sequence[str] = ()  # Real paths, which what the child leaves behind may still be writing.
    mounts: Sequence[Mount] = ()  # Any others, in order.

    def all_mounts(self) -> list[Mount]:
        return [*self.mounts, *[Mount(self.storage, self.place)] * (self.storage != self.place)]


class Ending(NamedTuple):
    code: int  # As `subprocess` gives it.
    cpu_seconds: float = 0
    peak_rss: int = 0
    accesses: Accesses | None = None
    unfinished: str = ""  # What was still at work on the outputs, and had to be stopped.
    is_displaced: bool = False  # Whether it was killed because it needs its place itself, and no mount.


def supervise(work: Callable[[], object], channel: int, setup: Setup) -> Ending | None:
    """Calls `work` in a child, and raises any OSError or ValueError that escapes from it.

    The build hangs up `channel` to stop the child, and the result is then None.
    """
    descendants.adopt_orphans()
    is_mounted = setup.storage != setup.place
    if wanted := setup.all_mounts():
        mount(wanted)
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with theirs:
        child = fork(lambda: _begin(work, theirs, setup.is_traced))
    tracer = None
    with ours:
        if setup.is_traced:
            error, listeners, _, _ = socket.recv_fds(ours, _MESSAGE, 1)
            if not listeners:
                raise pickle.loads(error)
            os.set_inheritable(listeners[0], False)
            (tracer := Tracer(str(setup.place), setup.ignored, is_mounted)).start(listeners[0], child)
        ending = _watch(child, channel, setup)
        with suppress(BlockingIOError):
            raise pickle.loads(ours.recv(_MESSAGE, socket.MSG_DONTWAIT))
    if ending and tracer:
        return ending._replace(accesses=tracer.finish(), is_displaced=tracer.is_displaced)
    return ending


def prepare() -> None:
    """Does in a server what each of its supervisors would otherwise repeat."""
    if not seccomp.unsupported():
        filter_and_call()


def _begin(work: Callable[[], object], supervisor: socket.socket, is_traced: bool) -> None:
    os.setpgid(0, 0)
    try:
        if is_traced:
            listener = seccomp.install(*filter_and_call())
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener)
            supervisor.sendmsg([b"."], [rights], seccomp.HANDOVER)
            os.close(listener)
        work()
    except (OSError, ValueError) as error:
        supervisor.send(pickle.dumps(error))
        raise


def _watch(child: int, channel: int, setup: Setup) -> Ending | None:
    events: SimpleQueue[Ending | None] = SimpleQueue()
    usual = {number: signal.signal(number, lambda *_: events.put(None)) for number in _STOPPING}
    earlier_seconds, earlier_largest = usage.of_ended()
    threads.start(lambda: events.put(_wait(child)))
    threads.start(lambda: events.put(_hung_up(channel)))
    ending, peak = _first_event(events)
    if not descendants.have_ended(LINGER if ending else 0):
        if ending and not ending.code and setup.outputs:
            ending = ending._replace(unfinished=_wait_for_writers(setup.outputs, events.empty))
        ending = ending if events.empty() else None
        if not descendants.send(signal.SIGTERM):
            _signal_group(child, signal.SIGTERM)
        descendants.kill_after(descendants.GRACE)
    _signal_group(child, signal.SIGKILL)
    seconds, largest = usage.of_ended()
    for number, handler in usual.items():
        signal.signal(number, handler)
    peak = max(peak, largest if largest > earlier_largest else 0, ending.peak_rss if ending else 0)
    return ending and ending._replace(cpu_seconds=seconds - earlier_seconds, peak_rss=peak)


def _first_event(events: SimpleQueue[Ending | None]) -> tuple[Ending | None, int]:
    """Waits for it, and also returns the most memory that the descendants were seen to hold together."""
    peak = 0
    while True:
        try:
            return events.get(timeout=SAMPLE_EVERY), peak
        except Empty:
            peak = max(peak, usage.held_together())


def _wait_for_writers(outputs: Sequence[str], may_wait: Callable[[], bool]) -> str:
    """Gives what is still at work a while to finish, and says what has not."""
    deadline = time.monotonic() + descendants.GRACE
    while unfinished := descendants.Activity(os.getpid()).unfinished(outputs):
        if time.monotonic() > deadline or not may_wait():
            break
        descendants.have_ended(LINGER)
    return unfinished


def _wait(child: int) -> Ending | None:
    with suppress(ChildProcessError):
        while True:
            pid, status, used = os.wait3(0)
            if pid == child:
                return Ending(os.waitstatus_to_exitcode(status), peak_rss=usage.most_held(used))
    return None


def _hung_up(channel: int) -> Ending | None:
    watch = select.poll()  # Unlike select, it takes a channel that a short run has closed already.
    watch.register(channel, select.POLLIN)
    watch.poll()
    return None


def _signal_group(leader: int, number: signal.Signals) -> None:
    """Only Linux lists descendants. Elsewhere the group stands for them."""
    with suppress(OSError):
        os.killpg(leader, number)
