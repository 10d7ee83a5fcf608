"""What the benchmark's sections share: running a command, its time and memory, and tables."""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

DOIT = [sys.executable, "-m", "doit"]


def isolated(environment):
    """Variables under which a command sees no store of the developer's or team's."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("IPUBUILD_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed tool has its bytecode.
    return inherited | dict(environment)


def timed(command, folder, environment=(), **options):
    return timed_output(command, folder, environment, **options)[0]


def timed_output(command, folder, environment=(), **options):
    """Seconds from start to exit, and all that it printed."""
    started = time.monotonic()
    done = subprocess.run(
        command, cwd=folder, env=isolated(environment), capture_output=True, text=True, **options
    )
    seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return seconds, done.stdout + done.stderr


def peak_memory(work):
    """The most bytes that all descendants held at once during `work()`, as Pss and as Rss. Linux only.

    Rss counts a shared page once for each process. Sampling takes CPU time, so never time this run.
    """
    peak = Counter()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not wait([running], timeout=0.02).done:
            peak |= sum(map(_memory, _descendants(os.getpid())), Counter())
        running.result()
    return peak["Pss"], peak["Rss"]


def _descendants(process):
    with suppress(OSError):
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield child
                yield from _descendants(child)


def _memory(process):
    with suppress(OSError):
        lines = map(str.split, Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()[1:])
        return Counter({name.rstrip(":"): 1024 * int(size) for name, size, _ in lines})
    return Counter()


def heading(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)
