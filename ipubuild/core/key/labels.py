"""The words of a manifest: the names of its ingredients, and their values."""

import json
from typing import Any

from ipubuild.core.store.blob import Blob, digest_of
from ipubuild.core.store.records import canonical

SHORT = 80


def shown(value: Any, limit: int = SHORT) -> str:
    text = canonical(value)
    return text.decode() if len(text) <= limit else f"#{digest_of(text)}"


def blob_shown(blob: Blob) -> str:
    if blob.kind == "value" and blob.inline and blob.size <= SHORT and b"\0" not in blob.inline:
        return blob.inline.decode()
    return f"#{blob.digest} {blob.kind}"


def child(where: str, name: str) -> str:
    return f"{where}.{name}" if name.isidentifier() else f"{where}[{json.dumps(name)}]"


def quoted(file: str) -> str:
    """A file's name in a label, where it must not pass for the part that says which argument it is in."""
    return json.dumps(file) if " (" in file or file.startswith('"') else file
