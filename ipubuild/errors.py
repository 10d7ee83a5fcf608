"""The error that users are meant to read."""

from collections.abc import Iterable


class BuildError(Exception):
    """A fault in what the user supplied or asked for. It is shown as its message, with no traceback."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to follow a complaint about `word`: the nearest known name, or else all of them."""
    import difflib

    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(names[:20]) or 'none'}{', ...' if len(names) > 20 else ''}."
