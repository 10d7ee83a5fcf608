"""The form in which a manifest leaves the machine: a value is its digest, unless it is known to be harmless.

A key is the digest of this form, so a teammate can check a record without its values.
"""

import re
from collections.abc import Mapping
from functools import cache

from ipubuild.core.store.blob import digest_of

# ipubuild itself words the values of these kinds. They hold versions, modes and the names of files and code.
_HARMLESS_KINDS = {
    *("Python", "class", "distribution", "engine", "function", "import", "library", "platform"),
    *("file", "folder", "home", "link", "linked", "loader", "missing", "outside", "project", "tree"),
    *("network", "outputs", "scratch", "state", "trace", "unkeyed", "verdict"),
}
# A digest would not hide one of so few values.
_GUESSABLE = re.compile(r"-?[\d.]{1,6}|true|false|null|empty|\[\]|\{\}")


def redacted(manifest: Mapping[str, str]) -> dict[str, str]:
    """Redacting it again changes nothing."""
    return {name: text if text[:1] == "#" else _value(name, text) for name, text in manifest.items()}


@cache
def _value(name: str, text: str) -> str:
    if name.partition(" ")[0] in _HARMLESS_KINDS or _GUESSABLE.fullmatch(text):
        return text
    return f"#{digest_of(text.encode(errors='surrogatepass'))}"
