"""What a check found, and how it reaches people and files."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ipubuild.engine.declare.project import Context
from ipubuild.errors import BuildError
from ipubuild.store.disk import unique_name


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


def conclude(context: Context, outcome: Outcome) -> None:
    """Ends a task that makes one check."""
    if outcome.is_bad:
        raise BuildError(outcome.text())
    context.say(outcome.text())


def report_file(context: Context, task: str, suffix: str) -> Path:
    """An earlier run's report is removed, so that it cannot pass for this one's."""
    path = (
        context.root / "build" / f"{task}{f'-{context.target_name}' if context.target_name else ''}.{suffix}"
    )
    path.unlink(missing_ok=True)
    return path


def write(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.{unique_name()}")
    try:
        path.parent.mkdir(exist_ok=True)
        aside.write_text(text, "utf-8", errors="backslashreplace")
        aside.replace(path)
    except OSError as error:
        raise BuildError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        aside.unlink(missing_ok=True)
