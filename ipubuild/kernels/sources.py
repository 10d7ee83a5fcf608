"""Finds the text that a kernel is built from."""

import re
from pathlib import Path


def file_of(kind: str) -> str:
    return f"{kind.removeprefix('bias_')}.c"


def sources_of(kind: str) -> dict[str, bytes]:
    """The kernel's file and every header of ours that it includes, by name."""
    sources: dict[str, bytes] = {}
    pending = {file_of(kind)}
    while pending:
        name = pending.pop()
        sources[name] = text = Path(__file__).with_name(name).read_bytes()
        pending |= {found.decode() for found in re.findall(rb'(?m)^\s*#\s*include\s*"([^"]+)"', text)}
        pending -= sources.keys()
    return sources
