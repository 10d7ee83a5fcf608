"""What passes between the engine and whatever runs a stage."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.errors import BuildError
from ipubuild.core.key.content import Resolved
from ipubuild.core.run import logs
from ipubuild.core.run.masking import Mask
from ipubuild.core.store.blob import Blob, Tree
from ipubuild.core.store.lease import Lease

Progress = Callable[[float, float, str], None]


class Inconclusive(BuildError):
    """The run's end says nothing about its inputs, so another try may go better."""


class Killed(Inconclusive):
    """The stage's process did not end of its own accord."""


class Room:
    """A run's temporary folder."""

    def __init__(self, top: Path, mask: Mask) -> None:
        self.mask, self.trace = mask, top / "trace"
        self.private = top.parents[1]  # The build's own folder, which has every room and scratch folder.
        self.work, self.temporary, self.log = top / "work", top / "tmp", top / "log"
        self.scratch: Path | None = None  # Where the stage's scratch folder lies while it runs.

    def kept_log(self) -> bytes:
        return logs.kept(self.log, self.mask, self.mask.longest)

    def output(self) -> str:
        """What a build shows of what the stage printed."""
        return logs.shown(self.kept_log())


class Reads(NamedTuple):
    facts: dict[str, str]  # See key/reads.py.
    is_shared: bool
    warning: str = ""
    topic: str = ""  # A build gives one warning on each.


@dataclass(frozen=True)
class Result:
    outputs: Tree
    peak_rss: int = 0
    passed: bool | None = None
    summary: str = ""
    note: str = ""
    memos: dict[str, Blob] = field(default_factory=dict)  # Those that changed, by argument.
    observations: dict[str, str | None] = field(default_factory=dict)  # See key/observations.py.
    reads: Reads | None = None  # For a traced command.


class Request(NamedTuple):
    function: str
    inputs: Mapping[str, Resolved]
    split: bool
    lease: Lease
    room: Room
    allowed: list[Path]
    watched: list[Path]
    memos: dict[str, tuple[str, Blob | None]]  # By argument: the name, and what was kept.


def ending(code: int) -> str:
    """How a process ended, given its exit code as `subprocess` reports it."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
