"""Watches over one child. When it ends, or the build asks or dies, all its descendants end too."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from ipubuild.core.processes import descendants

LINGER = 0.1  # Seconds in which what a finished child left behind, such as a `tee`, may end by itself.

# The exit code as `subprocess` gives it, and the peak memory in bytes. None if the child was interrupted.
Ending = tuple[int, int] | None


def supervise(start: Callable[[], int], channel: int) -> Ending:
    """`start` gives the id of a child that leads a process group. The build hangs up `channel` to stop it."""
    descendants.adopt_orphans()
    child = start()
    events: SimpleQueue[Ending] = SimpleQueue()
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: events.put(None))
    threading.Thread(target=lambda: events.put(_wait(child)), daemon=True).start()
    threading.Thread(target=lambda: events.put(_hung_up(channel)), daemon=True).start()
    ending = events.get()
    if not descendants.have_ended(LINGER if ending else 0):
        if not descendants.send(signal.SIGTERM):
            _signal_group(child, signal.SIGTERM)
        descendants.kill_after(descendants.GRACE)
    _signal_group(child, signal.SIGKILL)
    return ending


def _wait(child: int) -> Ending:
    with suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid == child:
                unit = 1 if sys.platform == "darwin" else 1024
                return os.waitstatus_to_exitcode(status), usage.ru_maxrss * unit
    return None


def _hung_up(channel: int) -> Ending:
    watch = select.poll()  # Unlike select, it takes a channel that a short run has closed already.
    watch.register(channel, select.POLLIN)
    watch.poll()
    return None


def _signal_group(leader: int, number: signal.Signals) -> None:
    """Only Linux lists descendants. Elsewhere the group stands for them."""
    with suppress(OSError):
        os.killpg(leader, number)
