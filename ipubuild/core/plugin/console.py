"""Shows running stages: as bars on a terminal, and as plain lines elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from ipubuild.core.declare.stage import Stage
from ipubuild.core.events import Done, Listener
from ipubuild.core.output import printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

LINE_EVERY = 5.0  # Seconds between a stage's plain lines of progress.


class Console(Listener):
    """Under another reporter, such as `-r json`, it is `quiet`, and prints only what it is asked to say."""

    def __init__(self, stream: Callable[[], TextIO], quiet: bool, is_live: bool) -> None:
        self.is_live = is_live
        self.has_lent_terminal = False
        self._has_printed: set[Stage] = set()
        self._stream = stream
        self._quiet = quiet
        self._lock = threading.RLock()
        self._display: Progress | None = None
        self._bars: dict[Stage, TaskID] = {}
        self._last_line: dict[Stage, float] = {}

    def say(self, text: str) -> None:
        with self._lock:
            if self._display:
                self._display.console.out(text, highlight=False)
            else:
                print(printable(text), file=self._stream(), flush=True)

    def remark(self, text: str) -> None:
        if not self._quiet:
            self.say(text)

    def waiting(self, name: str, what: str) -> None:
        self._tell(f"wait  {name}: for {what}")

    @contextmanager
    def foreground(self) -> Iterator[None]:
        self.close()
        self.has_lent_terminal = True
        try:
            yield
        finally:
            self.has_lent_terminal = False

    def started(self, stage: Stage, reason: str) -> None:
        with self._lock:
            self.remark(f"run   {stage.name}: {reason}")
            self._last_line[stage] = time.monotonic()
            if not self._quiet and self._stream().isatty():
                self._display = self._display or _start_display(self._stream())
                self._bars[stage] = self._display.add_task(stage.name, total=None, what="")

    def progress(self, stage: Stage, done: float, total: float, what: str) -> None:
        with self._lock:
            if self._display and stage in self._bars:
                self._display.update(self._bars[stage], completed=done, total=total or None, what=what)
            elif time.monotonic() - self._last_line[stage] > LINE_EVERY:
                self._last_line[stage] = time.monotonic()
                share = f"{done / total:.0%}" if total else f"{done:,.0f}"
                self.remark(f"      {stage.name}: {share} {what}".rstrip())

    def printed(self, stage: Stage, lines: list[str]) -> None:
        self._has_printed.add(stage)
        self._tell("\n".join(f"[{stage.name}] {line}" for line in lines))

    def interrupted(self, stage: Stage, last_lines: str) -> None:
        ending = f". Its last lines were:\n{last_lines}" if last_lines else ", and had printed nothing."
        self._tell(f"stop  {stage.name}: it was interrupted{ending}")

    def finished(self, stage: Stage, done: Done | None) -> None:
        with self._lock:
            if self._display and stage in self._bars:
                self._display.remove_task(self._bars.pop(stage))
            if done:
                note = f" ({done.note})" if done.note else ""
                is_new = done.log.strip() not in done.record.summary and stage not in self._has_printed
                log = f"\n{done.log}" if is_new else ""
                self.remark(f"done  {stage.name} in {done.record.seconds:.2f} s{note}{log}")

    def arrived(self, done: Done) -> None:
        if done.log.strip() not in done.record.summary:
            self.remark(f"hit   {done.stage.name}: from the {done.outcome} cache\n{done.log}")

    def close(self) -> None:
        with self._lock:
            if self._display:
                self._display.stop()
                self._display = None
                self._bars.clear()

    def _tell(self, text: str) -> None:
        """Another reporter has the standard output to itself."""
        if self._quiet:
            print(printable(text), file=sys.stderr)
        self.remark(text)


def _start_display(stream: TextIO) -> "Progress":
    from rich import console, progress

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[what]}", markup=False),
        console=console.Console(file=stream),
        transient=True,
    )
    display.start()
    return display
