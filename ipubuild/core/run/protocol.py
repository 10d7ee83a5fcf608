"""What passes between the engine and whatever runs a stage."""

import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ipubuild.core.errors import BuildError
from ipubuild.core.key.content import Resolved
from ipubuild.core.masking import Mask
from ipubuild.core.run import logs
from ipubuild.core.store.blob import Blob, Tree
from ipubuild.core.store.lease import Lease

if TYPE_CHECKING:
    from ipubuild.core.processes.supervisor import Ending

INPUT_TIME = 946_684_800 * 10**9  # The start of 2000, in UTC. A zip file can hold nothing before 1980.
Progress = Callable[[float, float, str], None]


class Inconclusive(BuildError):
    """The run's end says nothing about its inputs, so another try may go better."""


class Killed(Inconclusive):
    """The stage's process did not end of its own accord."""


class Unwritten(BuildError):
    """A stage succeeded, and one of its outputs or figures is missing."""


class Displaced(Killed):
    """The stage was about to ask a server, which cannot see the folder that is mounted at its place."""


class Room:
    """A run's temporary folder. The build finds at `top` what the stage sees at `place`."""

    def __init__(self, top: Path, place: Path, mask: Mask) -> None:
        self.top, self.place, self.mask = top, place, mask
        self.work, self.temporary, self.log = top / "work", top / "tmp", top / "log"
        self.launchers = top / "bin"
        self.has_old_state = False  # Whether the stage may find what its earlier runs left outside.
        self.dates_now = False  # Whether nothing tells which inputs have changed since such a run.
        self.dates: Mapping[str, int] = {}  # The times of a command's inputs, if it has a scratch folder.
        self.ended: Ending | None = None
        self.clock: Mapping[str, str] = {}  # The variables that shift a command's clock.
        self._kept: dict[tuple[Mask, int], bytes] = {}  # By the log's size. A long one is slow to search.

    @property
    def time(self) -> int:
        """The inputs' time, in nanoseconds. A tool with earlier work must find them newer than that."""
        return time.time_ns() if self.dates_now else INPUT_TIME

    def inside(self) -> "Room":
        room = Room(self.place, self.place, self.mask)
        room.dates_now = self.dates_now
        return room

    def kept_log(self, mask: Mask | None = None) -> bytes:
        mask = mask or self.mask
        if (key := (mask, self.log.stat().st_size)) not in self._kept:
            self._kept[key] = logs.kept(self.log, mask, mask.longest)
        return self._kept[key]

    def output(self) -> str:
        """What a build shows of what the stage printed."""
        return logs.shown(self.kept_log())


class Reads(NamedTuple):
    facts: dict[str, str]  # See key/facts.py.
    warning: str = ""
    topic: str = ""  # A build gives one warning on each.
    keeps_state: bool = False  # Whether it left a file outside its place that it also looks at.


@dataclass(frozen=True)
class Result:
    outputs: Tree
    passed: bool | None = None
    summary: str = ""
    note: str = ""
    memos: dict[str, Blob] = field(default_factory=dict)  # Those that changed, by argument.
    figures: Mapping[str, float] = field(default_factory=dict)


class Request(NamedTuple):
    function: str
    inputs: Mapping[str, Resolved]
    split: bool
    lease: Lease
    room: Room
    memos: dict[str, tuple[str, Blob | None]]  # By argument: the name, and what was kept.
    private: Mapping[str, str]  # What to mask in a verdict's summary, besides the variables it asks for.


def ending(code: int) -> str:
    """How a process ended, given its exit code as `subprocess` reports it."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
