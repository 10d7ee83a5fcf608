"""The errors that users are meant to read, and the phrases that messages share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager


class BuildError(Exception):
    """A fault in what the user supplied or asked for. It is shown as its message, with no traceback."""

    seconds = 0.0  # If it ended a stage's run, how long that had taken.


class Infeasible(BuildError):
    """What was asked for is well formed and cannot be made, such as a program too large for the chip."""

    facts: Mapping[str, object] = {}  # Plain data for the report. It outlasts the stage's process.


@contextmanager
def prefixed(prefix: str, kind: type[Exception] | tuple[type[Exception], ...] = BuildError) -> Iterator[None]:
    """An error of this kind becomes a BuildError that starts with `prefix`, such as a file's name."""
    try:
        yield
    except kind as error:
        raise BuildError(f"{prefix}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to follow a complaint about `word`: the nearest known name, or else all of them."""
    import difflib

    names = sorted(set(known))
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:20]) or 'none'}{', ...' if len(names) > 20 else ''}."


def and_more(items: Sized, most: int, noun: str = "") -> list[str]:
    """What follows the first `most` items, such as `["and 3 more files"]`, or nothing if that was all."""
    return [f"and {len(items) - most:,} more {noun}".rstrip()] if len(items) > most else []


def listed(names: Sequence[str], most: int) -> str:
    """Such as `a, b and 3 more`."""
    return " ".join([", ".join(names[:most]), *and_more(names, most)])
