"""Keeps the values of environment variables out of what a stage prints."""

import json
import os
import re
from collections.abc import Iterable, Mapping

SHORT = 4  # A shorter value, such as 1, is masked only where it is no part of a longer word or number.
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8
_LONGEST_SPELLING = 16  # Of one character: four bytes, each as an escape.


class Mask:
    """Replaces each value, and each line of one, with `${NAME}`."""

    def __init__(self, names: Iterable[str], environ: Mapping[str, str]) -> None:
        owners = {text: name for name in names for text in _texts(environ.get(name, ""))}
        texts = sorted(owners, key=len, reverse=True)
        self._names = [owners[text] for text in texts]
        self._pattern = re.compile("|".join(f"({_pattern(text)})" for text in texts))
        sizes = (sum(1 if _is_plain(each) else _LONGEST_SPELLING for each in text) for text in texts)
        self.longest = max(sizes, default=0)  # No match is longer.

    def __call__(self, text: str) -> str:
        if not self._names:
            return text
        return self._pattern.sub(lambda found: f"${{{self._names[(found.lastindex or 1) - 1]}}}", text)


def looks_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and bool(_SECRET_NAME.search(name))


def _texts(value: str) -> list[str]:
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= SHORT]
    return [value.strip(), *lines] if value.strip() else []


def _pattern(text: str) -> str:
    """Tools disagree on which characters to quote, so each one may come in any of its spellings."""
    pattern = "".join(each if _is_plain(each) else f"(?:{'|'.join(_spellings(each))})" for each in text)
    return pattern if len(text) >= SHORT else rf"(?<![^\W_]){pattern}(?![^\W_])"


def _spellings(character: str) -> list[str]:
    """As it is, and as shells, URLs, JSON and Python quote it."""
    forms = {character, f"\\{character}", json.dumps(character)[1:-1], ascii(character)[1:-1]}
    forms |= {"'": {"'\\''", "'\"'\"'"}, " ": {"+"}}.get(character, set())
    for escape in "%{:02X}", "%{:02x}", "\\x{:02x}", "\\{:03o}":
        forms.add("".join(map(escape.format, os.fsencode(character))))
    return [re.escape(form) for form in sorted(forms, key=len, reverse=True)]


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isalnum()
