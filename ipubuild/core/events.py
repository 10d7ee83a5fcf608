"""What became of each stage, and the listener that is told."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ipubuild.core import observed
from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.store.blob import Key, Tree
from ipubuild.core.store.records import Record

UNCHANGED = "unchanged"  # The reason for keeping the result that this checkout last used.


class StageFailed(BuildError):
    """Its message already names the stage. Its `__cause__` is the error that the stage raised."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds, self.at = seconds, time.time()


@dataclass(frozen=True)
class Done:
    stage: Stage
    outcome: Literal["ran", "local", "remote"]
    reason: str
    record: Record
    log: str = ""
    note: str = ""
    unconfirmed: str = ""  # For a kept verdict: why the remote could not be asked for a newer one.

    @property
    def key(self) -> Key:
        return self.record.key

    @property
    def outputs(self) -> Tree:
        return self.record.outputs

    def as_kept(self) -> "Done":
        """Returns it as the next build will find it."""
        return Done(self.stage, "local", UNCHANGED, self.record)

    def verdict(self, with_summary: bool = True) -> str:
        """A verdict in words, saying so if it is an earlier one."""
        record = self.record
        text = f"{self.stage.name}: {'passed' if record.passed else 'FAILED'}"
        if self.outcome != "ran":
            when = moment(record.created)
            text += f" (the verdict of {record.name} at {when} stands, as nothing that it judged has changed)"
        if self.outcome != "ran" and record.passed is False and record.harness:
            text += (
                f"\nIts harness ({listed(sorted(record.harness), 3)}) is not in its key. "
                f"If that has been mended, run `doit forget {self.stage.name}`."
            )
        if record.contradicted:
            other = "failed" if record.passed else "passed"
            text += f"\nIt is flaky: the same inputs {other} at {moment(record.contradicted)}."
        if self.unconfirmed:
            text += f"\nThe remote could not be asked for a newer verdict: {self.unconfirmed}."
        return f"{text}\n{record.summary}".rstrip() if with_summary else text

    def row(self) -> dict[str, Any]:
        ran = self.outcome == "ran"
        record, row = self.record, dict[str, Any](name=self.stage.name, outcome=self.outcome)
        row |= {name: getattr(record, name) if ran else 0 for name in ("seconds", "cpu_seconds", "peak_rss")}
        row |= {"reason": self.reason, "key": self.key}
        optional = {"note": self.note, "figures": record.figures, "secret": record.secret}
        row |= {name: value for name, value in optional.items() if value}
        row |= {"flaky": True} if record.contradicted else {}
        return row if self.record.passed is None else row | {"passed": self.record.passed}


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def failed_row(name: str, reason: str, seconds: float = 0) -> dict[str, Any]:
    """In place of `Done.row`, for a stage or a family that failed."""
    return {"name": name, "outcome": "failed", "seconds": seconds, "peak_rss": 0, "reason": reason}


class Arrival(NamedTuple):
    """How a stage came by its present key. A no-op leaves it alone."""

    key: Key
    outcome: str
    reason: str
    began: float  # When that build did.
    at: float


class Failure(NamedTuple):
    """A run that gave no result. It is kept in this checkout alone, until the stage has one."""

    at: float
    error: str
    log: str


class Listener:
    """Override what you want to show. Any thread may call these."""

    is_live = False  # Whether to call `printed`.

    def started(self, stage: Stage, reason: str) -> None:
        pass

    def progress(self, stage: Stage, done: float, total: float, what: str) -> None:
        pass

    def printed(self, stage: Stage, lines: list[str]) -> None:
        pass

    def interrupted(self, stage: Stage, last_lines: str) -> None:
        """The build ends while the stage runs."""

    def finished(self, stage: Stage, done: Done | None) -> None:
        """Follows each `started`, with None after a failure."""

    def arrived(self, done: Done) -> None:
        """A cache hit that is new to this checkout has a log."""

    def waiting(self, name: str, what: str) -> None:
        """A stage or a delivery has begun to wait for a lock."""

    @contextmanager
    def foreground(self) -> Iterator[None]:
        """Surrounds another process's use of the terminal."""
        yield

    def remark(self, text: str) -> None:
        """A line that belongs to no stage, such as how far a download has got."""

    def warn(self, message: str) -> None:
        observed.give_up()  # The next build may have to say it again.
        print(f"warning: {message}", file=sys.stderr)
