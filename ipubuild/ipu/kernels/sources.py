"""Finds the text that a kernel is built from."""

import re
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.errors import BuildError


def sources_of(file: str) -> dict[str, bytes]:
    """The kernel's file and every header of ours that it includes, by name."""
    sources: dict[str, bytes] = {}
    pending = {file}
    while pending:
        name = pending.pop()
        if not observed.is_file(path := Path(__file__).with_name(name)):
            raise BuildError(f"A kernel needs {name}, and there is no such file in {path.parent}.")
        sources[name] = text = path.read_bytes()
        pending |= {found.decode() for found in re.findall(rb'(?m)^\s*#\s*include\s*"([^"]+)"', text)}
        pending -= sources.keys()
    return sources
