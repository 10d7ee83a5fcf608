"""Keeps values out of what a stage prints."""

import binascii
import json
import os
import re
from collections.abc import Mapping

SHORT = 4  # A shorter value, such as 1, is masked only where it is no part of a longer word or number.
# A password, a token in place of the user, or a credential in the query. Digits and a slash are a port.
IN_URL = re.compile(
    r"(?P<before>://[^\s/:@]*:(?!\d+/)|://(?=[\w%.~-]{16,}@)"
    r"|[?&][\w-]{,40}(?i:token|key|secret|password|sig|signature)=(?P<query>))"
    r"(?!\$\{)(?P<secret>(?(query)[^\s&#\"']+|(?:[^\s/]{1,500}|[^\s@]{1,500})(?=@)))"
)
_LONGEST_SPELLING = 16  # Of one character: four bytes, each as an escape.
_SHORTEST_ENCODED = 8  # Bytes.
_PLAIN_RUN = re.compile("[A-Za-z0-9]+")


class Mask:
    """Replaces each value, and each line of one, with `${NAME}`, and the password in any URL with `***`."""

    def __init__(self, values: Mapping[str, str]) -> None:
        """A name may end in `#` and more, which is not shown."""
        self.values = values
        self._owners = {text: name.partition("#")[0] for name in values for text in _texts(values[name])}
        self._runs = {text: _PLAIN_RUN.findall(text) for text in self._owners}

    @property
    def longest(self) -> int:
        """No match of a value is longer."""
        sizes = (sum(1 if _is_plain(each) else _LONGEST_SPELLING for each in text) for text in self._owners)
        return max(sizes, default=0)

    def __call__(self, text: str) -> str:
        # Few values occur, and the pattern of each is slow to compile.
        found = [each for each, runs in self._runs.items() if all(run in text for run in runs)]
        if found := sorted(found, key=len, reverse=True):
            pattern = "|".join(f"({_pattern(each)})" for each in found)
            text = re.sub(
                pattern, lambda match: f"${{{self._owners[found[(match.lastindex or 1) - 1]]}}}", text
            )
        return IN_URL.sub(r"\g<before>***", text)


def _texts(value: str) -> list[str]:
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= SHORT]
    return [value.strip(), *lines, *in_base64(value.strip())] if value.strip() else []


def in_base64(value: str) -> list[str]:
    """Returns the part that does not depend on the bytes around it, for each of its three alignments."""
    if len(data := os.fsencode(value)) < _SHORTEST_ENCODED:
        return []
    parts = (data[start : len(data) - (len(data) - start) % 3] for start in range(3))
    return [binascii.b2a_base64(part, newline=False).decode() for part in parts]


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
