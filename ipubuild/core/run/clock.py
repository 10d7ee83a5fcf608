"""Finds out whether a command hangs under libfaketime, which `repro` loads to shift its clock.

A program whose allocator asks for the time, as rustc's does, deadlocks in it before `main`.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from ipubuild.core.run.protocol import Killed, Room
from ipubuild.core.trace import seccomp

UNSHIFTED = "with the real clock, as it hung or failed under faketime"  # The note of its second run.
LOOK_EVERY = 0.5  # Seconds.


class Watchdog:
    def __init__(self, room: Room, patience: float) -> None:
        """After `patience` seconds the command counts as hung, whatever it is doing."""
        self._variable = b"\0TMPDIR=" + bytes(room.inside().temporary) + b"\0"
        self._futex = str(seccomp.numbers(os.uname().machine).get("futex"))
        self._looked, self._deadline = time.monotonic(), time.monotonic() + patience
        self._blocked: set[tuple[str, ...]] = set()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._looked < LOOK_EVERY:
            return
        blocked = set(filter(None, map(self._locks_awaited, Path("/proc").glob("[0-9]*"))))
        if blocked & self._blocked or now > self._deadline:
            raise Killed("It hung under faketime.")
        self._looked, self._blocked = now, blocked

    def _locks_awaited(self, process: Path) -> tuple[str, ...]:
        """Describes one of the command's processes if all its threads wait for a lock, with no time limit."""
        with suppress(OSError):
            if self._variable in b"\0" + (process / "environ").read_bytes():
                calls = [file.read_text() for file in sorted(process.glob("task/*/syscall"))]
                if calls and all(
                    words[0] == self._futex and words[4] == "0x0" for words in map(str.split, calls)
                ):
                    return process.name, *calls
        return ()
