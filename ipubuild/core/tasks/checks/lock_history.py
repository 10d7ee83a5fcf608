"""A lock as each commit had it. It reads git, and builds nothing."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.errors import BuildError
from ipubuild.core.git import contents, git
from ipubuild.core.tables import parse_toml
from ipubuild.core.tasks.checks import lock_file
from ipubuild.core.tasks.checks.lock_file import Lock

Series = dict[tuple[str, str], dict[str, float]]  # For each source and figure, its value at each commit.


class Change(NamedTuple):
    """A commit that changed the lock."""

    commit: str
    time: int
    subject: str
    before: Lock | None  # The last one that could be read.
    after: Lock | None  # None if the commit removed it, or left it unreadable.
    fault: str


def changes(root: Path, where: str, revisions: str, most: int = -1) -> list[Change]:
    """Returns the newest of them, oldest first. A merge stands for all the commits that it brings in."""
    options = ["--first-parent", f"--max-count={most}", "--no-commit-header", "--format=%H %ct %s"]
    listing = git(root, "--literal-pathspecs", "rev-list", *options, revisions, "--", where)
    commits = [line.split(" ", 2) for line in reversed(listing.split("\n")) if line]
    if not commits:
        return []
    names = [f"{commits[0][0]}^", *(commit for commit, _, _ in commits)]
    (before, fault), *locks = (
        _parsed(data, where) for data in contents(root, [f"{name}:./{where}" for name in names])
    )
    before, found = committed(root, where, names[0]) if fault else before, []
    for (commit, time, subject), (after, fault) in zip(commits, locks, strict=True):
        found.append(Change(commit, int(time), subject, before, after, fault))
        before = before if fault else after
    return found


def committed(root: Path, where: str, revision: str = "HEAD") -> Lock | None:
    """Returns the last one that was committed and can be read, if there is a repository."""
    with suppress(BuildError):
        for change in changes(root, where, revision, most=1):
            return change.before if change.fault else change.after
    return None


def series(changes: Sequence[Change]) -> Series:
    found: Series = {}
    for change in changes:
        for source, figures in change.after.figures.items() if change.after else ():
            for name, value in figures.items():
                found.setdefault((source, name), {})[change.commit] = value
    return found


def most_moved(found: Series, most: int) -> list[tuple[str, str]]:
    def spread(key: tuple[str, str]) -> float:
        low, high = min(found[key].values()), max(found[key].values())
        return (high - low) / (max(abs(low), abs(high)) or 1)

    return sorted(found, key=spread, reverse=True)[:most]


def _parsed(data: bytes | None, where: str) -> tuple[Lock | None, str]:
    try:
        return None if data is None else lock_file.parse(parse_toml(data, where), where), ""
    except BuildError as error:
        return None, str(error)
