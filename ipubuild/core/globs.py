"""Finds the files that a pattern names. It follows links, but not round a loop, and skips nothing unread."""

import fnmatch
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ipubuild.core import observed

_WILD = re.compile(r"[*?[]")
_QUOTED = re.compile(r"\[([*?[])\]")


class Found(NamedTuple):
    name: str  # From where the search began.
    path: Path
    real: Path | None  # For a folder, its path without links.


def quoted(name: str) -> str:
    """Returns the pattern that matches only this name."""
    return _WILD.sub(r"[\g<0>]", name) if _WILD.search(name) else name


def unquoted(pattern: str) -> str:
    return _QUOTED.sub(r"\1", pattern)


def matches(top: Path, pattern: str, generated: Container[Path], *, whole: bool = True) -> list[Found]:
    """Returns each match once. If `whole`, a folder that matches is followed by what it holds.

    Wildcards pass over hidden names, and over what builds write unless the pattern starts there.
    """
    if not _WILD.search(pattern) and not pattern.endswith("/") and observed.is_file(path := top / pattern):
        return [Found(os.path.normpath(pattern), path, None)]  # A `foreach` table asks this for each file.
    found = _search(top, pattern, generated, whole)
    # Unlike `*` and `?`, brackets do not match themselves, and a real name may have them.
    if "[" in pattern and not (found and _QUOTED.search(pattern)):
        found |= _search(top, quoted(pattern), generated, whole)
    return list(found.values())


def files(top: Path, pattern: str, generated: Container[Path]) -> list[str]:
    """The names of the files that match, and of those in the folders that do."""
    return [each.name for each in matches(top, pattern, generated) if not each.real]


# As `files`. A snapshot then has only the matches, so that an editor's swap file does not outdate it.
noted_files = observed.as_one(
    "files", lambda top, pattern, *generated: files(Path(top), pattern, set(map(Path, generated)))
)


def would_match(parts: Sequence[str], names: Sequence[str]) -> tuple[bool, list[str]]:
    """Says whether a pattern would take in a path, were it there. Both are split at their slashes.

    It also returns the parts of the pattern that could go on to match inside it, if it were a folder.
    """
    given = [_step(part) for part in parts]
    steps = [*given, _step("**") if any(map(_is_wild, parts)) else _Step(bool, repeats=True)]
    reached = _due(given, {0})
    for name in names:
        reached = _due(given, _past(steps, reached, name))
    return len(parts) in reached, [parts[at] for at in sorted(reached) if at < len(parts)]


def taking_in(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Returns a test of whether one of these matches a path, or a folder above it, hidden or not."""
    each_steps = [[_step(part, takes_hidden=True) for part in Path(each).parts] for each in patterns]

    def is_taken(steps: list[_Step], path: str) -> bool:
        reached = _due(steps, {0})
        for name in path.split("/"):
            if not reached or len(steps) in reached:
                break
            reached = _due(steps, _past(steps, reached, name))
        return len(steps) in reached

    return lambda path: any(is_taken(steps, path) for steps in each_steps)


def matches_but(top: Path, pattern: str, generated: Container[Path], exclude: Sequence[str]) -> list[Found]:
    """As `matches`, less what `exclude` takes in. It reads no excluded folder."""
    if not exclude:
        return matches(top, pattern, generated)
    is_excluded = taking_in(exclude)
    skipped = _Skipped(generated, observed.resolved(top), is_excluded)
    return [each for each in matches(top, pattern, skipped) if not is_excluded(each.name)]


def is_like_a_file(name: str) -> bool:
    """Says whether it ends as `a.c` does, and `zlib-1.3` does not."""
    return bool(re.search(r"\.[A-Za-z]\w{0,10}$", name))


def _search(top: Path, pattern: str, generated: Container[Path], whole: bool) -> dict[str, Found]:
    parts = Path(pattern).parts
    plain = next((at for at, part in enumerate(parts) if _is_wild(part)), len(parts))
    start = unquoted(os.path.join("", *parts[:plain]))  # noqa: PTH118
    name, path, takes_files = os.path.normpath(start), top / start, not pattern.endswith("/")
    if observed.is_dir(path):
        search = _Search(
            Found(name, path, observed.resolved(path)), parts[plain:], generated, whole, takes_files
        )
        return {each.name: each for each in search.found()}
    is_match = plain == len(parts) and takes_files and _kind(path)
    return {name: Found(name, path, None)} if is_match else {}


class _Skipped:
    def __init__(self, generated: Container[Path], top: Path, is_excluded: Callable[[str], bool]) -> None:
        self._generated, self._top, self._is_excluded = generated, f"{top}/", is_excluded

    def __contains__(self, real: object) -> bool:
        name = str(real).removeprefix(self._top)
        return real in self._generated or (name[0] != "/" and self._is_excluded(name))


class _Step(NamedTuple):
    """One part of a pattern."""

    accepts: Callable[[str], object]
    name: str | None = None  # If it has no wildcard.
    repeats: bool = False  # It stands for any number of names, or for none.


class _Place(NamedTuple):
    """A folder, and the steps that its names may match. All routes to one place find the same there."""

    real: Path
    due: frozenset[int]


class _Search:
    """Tries all the ways to match at once, and reads each place once however many links lead to it."""

    def __init__(
        self,
        start: Found,
        parts: tuple[str, ...],
        generated: Container[Path],
        whole: bool,
        takes_files: bool,
    ) -> None:
        assert start.real
        self._steps, self._end = [_step(part) for part in parts], len(parts)
        # The steps that take a file.
        self._final = {self._end - 1, self._end} if takes_files else {self._end}
        if whole:
            self._steps.append(_step("**") if parts else _Step(_is_lasting, repeats=True))
        self._start, self._generated = start, generated
        self._first = self._place(start.real, {0})
        # What may match in each place: a file, as None, or a further place.
        self._contents: dict[_Place, dict[str, _Place | None]] = {}
        self._errors: dict[_Place, OSError] = {}

    def found(self) -> Iterator[Found]:
        """Gives a file a name for each route to it. A place that leads to no file is entered only once."""
        fruitful, entered = self._explore(), set[_Place]()
        pending: list[tuple[Found, _Place, tuple[Path, ...]]] = [(self._start, self._first, ())]
        while pending:
            folder, place, above = pending.pop()
            if self._end in place.due:
                yield folder
            if place in entered and place not in fruitful:
                continue
            if error := self._errors.get(place):
                raise OSError(error.errno, error.strerror, str(folder.path))
            entered.add(place)
            above = (*above, place.real)
            for name, inner in self._contents[place].items():
                path = folder.path / name
                child = Found(os.path.normpath(f"{folder.name}/{name}"), path, inner.real if inner else None)
                if not inner:
                    yield child
                elif name == "..":
                    pending.append((child, inner, ()))
                elif inner.real.parent == place.real or not _leads_back(inner.real, above):
                    pending.append((child, inner, above))

    def _explore(self) -> set[_Place]:
        """Reads every place that the pattern can reach, and returns those that lead to a file."""
        sources, pending = defaultdict[_Place, list[_Place]](list), [self._first]
        while pending:
            if (place := pending.pop()) in self._contents:
                continue
            try:
                self._contents[place] = dict(self._read(place))
            except OSError as error:
                self._contents[place], self._errors[place] = {}, error
            for inner in filter(None, self._contents[place].values()):
                sources[inner].append(place)
                pending.append(inner)
        fruitful = set[_Place]()
        pending = [place for place, contents in self._contents.items() if None in contents.values()]
        while pending:
            fruitful.add(place := pending.pop())
            pending += sources.pop(place, ())
        return fruitful

    def _read(self, place: _Place) -> Iterator[tuple[str, _Place | None]]:
        steps = {at: self._steps[at] for at in place.due if at < len(self._steps)}
        for name, kind in sorted(_entries(place.real, [step.name for step in steps.values()]).items()):
            if not (passed := [at for at, step in steps.items() if step.accepts(name)]):
                continue
            is_indirect = kind == "link" or name == ".."
            if not (observed.is_dir(place.real / name) if is_indirect else kind == "folder"):
                if not self._final.isdisjoint(passed):
                    yield name, None
                continue
            real = observed.resolved(place.real / name) if is_indirect else place.real / name
            is_loop = is_indirect and _leads_back(real, (place.real, self._first.real))
            if name == ".." or not (is_loop or real in self._generated):
                yield name, self._place(real, {at if steps[at].repeats else at + 1 for at in passed})

    def _place(self, real: Path, reached: set[int]) -> _Place:
        return _Place(real, _due(self._steps[: self._end], reached))


def _past(steps: Sequence[_Step], reached: frozenset[int], name: str) -> set[int]:
    """Returns the steps that are next, after those that accept a name."""
    return {at + (not steps[at].repeats) for at in reached if steps[at].accepts(name)}


def _due(steps: Sequence[_Step], reached: set[int]) -> frozenset[int]:
    """Adds the steps that follow if a `**` stands for no name."""
    for at, step in enumerate(steps):
        if at in reached and step.repeats:
            reached.add(at + 1)
    return frozenset(reached)


def _step(part: str, takes_hidden: bool = False) -> _Step:
    if not _is_wild(part):
        return _Step(unquoted(part).__eq__, unquoted(part))
    fits = re.compile(fnmatch.translate(part)).match
    return _Step(
        lambda name: (name[0] != "." or part[0] == "." or takes_hidden) and _is_lasting(name) and fits(name),
        repeats=part == "**",
    )


def _is_wild(part: str) -> bool:
    return bool(_WILD.search(_QUOTED.sub("", part)))


def _is_lasting(name: str) -> bool:
    """`__pycache__` comes and goes with use, and stands only for the sources beside it."""
    return name != "__pycache__"


def _entries(folder: Path, names: list[str | None]) -> dict[str, str]:
    """Returns the kind of each of these names that a folder has. None asks for all that it holds."""
    listed = observed.entries(folder) if None in names else {}
    entries = {name: kind for name, kind in listed.items() if not _is_editor_lock(folder, name, kind)}
    return entries | {name: kind for name in names if name and (kind := _kind(folder / name))}


def _is_editor_lock(folder: Path, name: str, kind: str) -> bool:
    return name[0] == "." and kind == "link" and not observed.exists(folder / name)


def _leads_back(real: Path, route: tuple[Path, ...]) -> bool:
    return any(each.is_relative_to(real) for each in route)


def _kind(path: Path) -> str | None:
    try:
        mode = observed.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return "link" if stat.S_ISLNK(mode) else "folder" if stat.S_ISDIR(mode) else "file"
