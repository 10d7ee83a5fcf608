"""`history:T`: a row for each commit that changed a target's lock."""

import json
import time
from typing import Any

from ipubuild.core.changes import share
from ipubuild.core.errors import listed, prefixed
from ipubuild.core.files import write_atomically
from ipubuild.core.git import is_shallow
from ipubuild.core.tasks.checks import lock, lock_history
from ipubuild.core.tasks.checks.lock_file import Lock, changed
from ipubuild.core.tasks.checks.lock_history import Change
from ipubuild.core.tasks.checks.rebuild.repository import commit_of
from ipubuild.core.tasks.context import Context

VERSION = 1
MOST_COLUMNS = 8  # Of figures.
_NO_LOCK = Lock({}, {}, {})


def run(context: Context) -> None:
    where, since = lock.file_of(context, context.target), context.variables.get("since")
    file = context.root / "build" / f"{where.removeprefix('rules/').removesuffix('.lock')}.history.json"
    file.unlink(missing_ok=True)
    with prefixed("history reads the commits of a git repository"):
        head = commit_of(context.root, "HEAD")
    with prefixed(f"since={since} is no git revision here"):
        start = None if since is None else commit_of(context.root, since)
    changes = lock_history.changes(context.root, where, f"{start}..{head}" if start else head)
    shallow = is_shallow(context.root) and not (start and changes and changes[0].before)
    about = {
        "version": VERSION,
        "target": context.target_name,
        "lock": where,
        "since": start,
        "shallow": shallow,
    }
    write_atomically(file, json.dumps(about | {"commits": list(map(_as_json, changes))}, indent=1) + "\n")
    lines = (
        _table(changes) if changes else [f"No commit{f' since {since}' if start else ''} changed {where}."]
    )
    if shallow:
        lines.append(
            "This clone is shallow, so the first row may stand for many commits. Run `git fetch --unshallow`."
        )
    context.say("\n".join([*lines, f"Wrote build/{file.name}"]))


def _as_json(change: Change) -> dict[str, Any]:
    before, after = change.before or _NO_LOCK, change.after or _NO_LOCK
    found = {"commit": change.commit, "time": change.time, "subject": change.subject}
    if change.fault:
        return found | {"files": [], "stages": [], "figures": {}, "error": change.fault}
    files, stages = changed(before.files, after.files), changed(before.stages, after.stages)
    return found | {"files": files, "stages": stages, "figures": after.figures}


def _table(changes: list[Change]) -> list[str]:
    series = lock_history.series(changes)
    shown = sorted(lock_history.most_moved(series, MOST_COLUMNS))
    rows = [
        ["", "", *(source for source, _ in shown), "", ""],
        ["commit", "date", *(name for _, name in shown), "changed", "subject"],
    ]
    for change in changes:
        date = time.strftime("%Y-%m-%d", time.gmtime(change.time))
        subject = "".join(each if each.isprintable() else " " for each in change.subject)
        rows.append(
            [change.commit[:10], date, *(_cell(change, *each) for each in shown), _what(change), subject]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    rest = f"These are the {len(shown)} of {len(series):,} figures that moved most. The file has them all."
    return list(filter(None, lines)) + [rest] * (len(series) > len(shown))


def _cell(change: Change, source: str, name: str) -> str:
    before, after = (
        (each or _NO_LOCK).figures.get(source, {}).get(name) for each in (change.before, change.after)
    )
    if after is None:
        return "-"
    return f"{after:,} ({share(before, after)})" if before and before != after else f"{after:,}"


def _what(change: Change) -> str:
    before, after = change.before, change.after
    if not after:
        return "the lock is unreadable" if change.fault else "the lock was removed"
    if not before:
        return "the lock was added"
    if files := changed(before.files, after.files):
        return listed(files, 1)
    if before.figures != after.figures:
        return "only figures"
    return "only stages" if before.stages != after.stages else "nothing"
