"""What a check found, and how it reaches people and files."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.context import Context


@dataclass(frozen=True)
class Outcome:
    """An `error` kept the check from being made. `facts` are for programs, and `details` for people."""

    status: Literal["passed", "failed", "error", "skipped"]
    summary: str
    details: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    check: str = ""
    target: str = ""
    seconds: float = 0

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped")

    @property
    def name(self) -> str:
        return f"{self.check}:{self.target}" if self.target else self.check

    def text(self) -> str:
        word = self.status.upper() if self.is_bad else self.status
        details = (f"  {line}".rstrip() for line in self.details)
        return "\n".join([f"{self.name} {word}: {self.summary}", *details])

    def as_json(self) -> dict[str, Any]:
        fields = ("check", "target", "status", "summary", "seconds", "details")
        return {name: getattr(self, name) for name in fields} | self.facts


def outcome_of(check: str, target: str, work: Callable[[], Outcome]) -> Outcome:
    """No fault may pass for a success, or keep the other checks from being made and reported."""
    started = time.monotonic()
    try:
        outcome = work()
    except (BuildError, OSError) as error:
        summary, _, rest = str(error).partition("\n")
        outcome = Outcome("error", summary, rest.splitlines())
    except (Exception, SystemExit) as error:
        outcome = Outcome("error", repr(error), traceback.format_exc().splitlines())
    return replace(outcome, check=check, target=target, seconds=round(time.monotonic() - started, 3))


def conclude(context: Context, name: str, check: Callable[[Context, Target], Outcome]) -> None:
    """Makes a check that is a task of its own."""
    target = context.target
    if (outcome := outcome_of(name, target.name, lambda: check(context, target))).is_bad:
        raise BuildError(outcome.text())
    context.say(outcome.text())


def report_file(context: Context, task: str, suffix: str) -> Path:
    """An earlier run's report is removed, so that it cannot pass for this one's."""
    stem = f"{task}-{context.target_name}" if context.target_name else task
    (path := context.root / "build" / f"{stem}.{suffix}").unlink(missing_ok=True)
    return path
