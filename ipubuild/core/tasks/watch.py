"""`watch:T`: builds, and builds again after each change. Each is a new doit, so it has the new code."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from ipubuild.core.engine import watching
from ipubuild.core.errors import listed, prefixed
from ipubuild.core.scheduler import stepping_aside
from ipubuild.core.tasks.catalog import WATCH_REPORT
from ipubuild.core.tasks.context import Context

ALWAYS = ("rules/*", "*.py", "cache/policy.toml")  # Even a build that cannot start depends on these.
# In milliseconds. Not every file system tells of changes, and a new folder is not watched yet.
LOOK_EVERY = 2000


def run(context: Context) -> None:
    root, generated = context.root, {(context.root / "build").resolve(), context.cache.folder}
    words = [
        f"build:{context.target_name}",
        *(f"{name}={value}" for name, value in context.variables.items()),
    ]

    def states(names: Iterable[str]) -> dict[str, str]:
        return {name: watching.state(name, generated) for name in names}

    seen: dict[str, str] = {}
    # The builds have its name in their environment. So they use each other's snapshots, and no earlier one.
    with stepping_aside(), tempfile.NamedTemporaryFile(prefix="ipubuild-watch-") as report:
        while True:
            patterns = states(watching.pattern_name(root, pattern) for pattern in ALWAYS)
            files = [str(root / name) for names in patterns.values() for name in names.split("\0") if name]
            always = patterns | states(files)
            before = states(seen) | always
            has_failed, is_whole, found = _build([*context.doit, *words], root, report)
            before = states(found.keys() - before.keys()) | before
            # A failed build may not have come to all that it depends on, and a narrow one need not.
            seen = {
                name: before[name] for name in ([*always, *found] if is_whole and not has_failed else before)
            }
            seen |= {name: state for name, state in found.items() if state is not None}
            context.say(
                f"build:{context.target_name} {'FAILED' if has_failed else 'is done'}. Watching for changes."
            )
            changed = _wait(seen, generated)
            names = [os.path.relpath(name, root) if name.startswith(f"{root}/") else name for name in changed]
            context.say(f"\nChanged: {listed([_shown(name) for name in names], 3)}")


def report(context: Context, file: Path, others: Iterable[str], is_narrow: bool) -> None:
    """At the end of a watched build. `others` are files on which it depended, unknown to the engine."""
    modules = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    own = [path for path in modules if path.startswith(f"{context.root}/") and "-packages/" not in path]
    names = [*own, *(str(context.root / name) for name in others if not name.startswith("build/"))]
    names += [watching.pattern_name(context.root, pattern) for pattern in context.project.globs]
    with suppress(FileNotFoundError), file.open("r+") as stream:  # The watch may have ended.
        json.dump([not is_narrow, dict.fromkeys(names) | watching.snapshot(context.engine.workspace)], stream)


def _build(command: list[str], root: Path, report: IO[bytes]) -> tuple[bool, bool, watching.Snapshot]:
    """Returns whether it failed, whether it keyed every stage, and what it looked at."""
    reading = threading.Lock()

    def stop() -> None:
        reading.acquire()  # For good, so that the task's thread does not read the report as it closes.
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)  # Ctrl-C reaches it too, and a second signal would cut its tidying short.
        process.terminate()
        process.wait()
        report.close()

    report.truncate(report.seek(0))
    process = subprocess.Popen(command, cwd=root, env=os.environ | {WATCH_REPORT: report.name})
    atexit.register(stop)  # Ctrl-C ends a task's thread without running its `finally`.
    process.wait()
    with reading:
        atexit.unregister(stop)
        is_whole, found = json.loads(report.read() or "[false, {}]")
        return process.returncode != 0, is_whole, found


def _wait(seen: Mapping[str, str], generated: set[Path]) -> list[str]:
    """An event is only a reason to look, so a build's own files and an editor's never start one."""
    import watchfiles

    def changed() -> list[str]:
        return [name for name, state in seen.items() if watching.state(name, generated) != state]

    with prefixed("Cannot watch for changes", (OSError, RuntimeError)):
        while not (names := changed()):
            folders = set(map(watching.folder_of, seen))
            with suppress(FileNotFoundError):
                for _ in watchfiles.watch(
                    *folders,
                    watch_filter=None,
                    recursive=False,
                    rust_timeout=LOOK_EVERY,
                    yield_on_timeout=True,
                    ignore_permission_denied=True,
                ):
                    if changed():
                        break
    return names


def _shown(name: str) -> str:
    return f"what {json.loads(name)[1]} matches" if name.startswith('["') else name
