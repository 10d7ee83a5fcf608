"""Keeps the values of environment variables out of what a stage prints."""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

SHORT = 4  # A shorter value, such as 1, is masked only where it is no part of a longer word or number.


class Mask:
    """Replaces each value with `${NAME}`."""

    def __init__(self, names: Iterable[str], environ: Mapping[str, str]) -> None:
        self._names = {form: name for name in names for form in _forms(environ.get(name, "")) if form.strip()}
        forms = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_pattern, forms)))
        self.longest = len(forms[0]) if forms else 0

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"${{{self._names[found[0]]}}}", text) if self._names else text


def _forms(value: str) -> set[str]:
    """As it is, line by line, and as shells, JSON, Python and URLs quote it."""
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= SHORT]
    shells = [value.replace("'", escaped) for escaped in ("'\\''", "'\"'\"'")]
    quoted = [json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, safe="", errors="surrogateescape")]
    return {value, value.strip(), *lines, *shells, *quoted} if value.strip() else set()


def _pattern(form: str) -> str:
    return re.escape(form) if len(form) >= SHORT else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
