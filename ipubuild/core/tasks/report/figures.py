"""A target's figures beside its lock's, and a chart of each over the commits that changed the lock."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ipubuild.core.changes import against, moved
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.tasks.checks import lock, lock_history
from ipubuild.core.tasks.checks.holding import Row
from ipubuild.core.tasks.checks.lock_history import Change
from ipubuild.core.tasks.context import Context

MOST_COMMITS, MOST_CHARTS, MOST_MOVES, MOST_NAMES = 500, 48, 20, 6
MOST_BYTES = 4_000_000  # Of all the locks that it reads, which take about a second.


class Point(NamedTuple):
    change: Change | None  # None for the work tree.
    value: float
    x: float  # These are percentages, from the top left.
    y: float
    move: str  # Empty if the value is the one before.


class Trend(NamedTuple):
    source: str
    name: str
    points: list[Point]


def describe(context: Context, rows: Sequence[Row]) -> dict[str, Any]:
    changes, where = [], lock.file_of(context, context.target)
    with suppress(BuildError, OSError):  # There need be no repository, and no lock.
        most = min(MOST_COMMITS, MOST_BYTES // max(1, (context.root / where).stat().st_size) + 2)
        changes = lock_history.changes(context.root, where, "HEAD", most)
    series, now = lock_history.series(changes), {(row.source, row.name): row.value for row in rows}
    # A stage that has gone has no chart. One that has not run yet does.
    series = {key: values for key, values in series.items() if key in now or changes[-1].commit in values}
    unmeasured = [f"{name} of {source}" for source, name in series if (source, name) not in now]
    for key in series.keys() & now.keys():
        if now[key] != [*series[key].values()][-1]:
            series[key][""] = now[key]
    series = {key: values for key, values in series.items() if len(values) > 1}
    charted = lock_history.most_moved(series, MOST_CHARTS)
    by_commit = {change.commit: change for change in changes}
    return {
        "rows": sorted(rows, key=Row.urgency),
        "unmeasured": listed(unmeasured, MOST_NAMES),
        "against": against,
        "trends": [Trend(*key, _points(series[key], by_commit)) for key in charted],
        "uncharted": len(series) - len(charted),
        "most_moves": MOST_MOVES,
    }


def _points(values: dict[str, float], by_commit: dict[str, Change]) -> list[Point]:
    low, high = min(values.values()), max(values.values())
    points: list[Point] = []
    for index, (commit, value) in enumerate(values.items()):
        y = 100 * (high - value) / (high - low) if high > low else 50
        move = moved(points[-1].value, value) if points and points[-1].value != value else ""
        points.append(
            Point(by_commit.get(commit), value, round(100 * index / (len(values) - 1), 2), round(y, 2), move)
        )
    return points
