"""What a stage printed: how much of it is kept, and how much a build shows."""

import os
import re
from collections.abc import Callable
from pathlib import Path

KEPT = 1_000_000  # Bytes. Of more than this, the first and the last half are kept.
SHOWN = 20_000  # Characters from the end. The warnings before them are shown too.
MOST_WARNINGS = 50
LAST_LINES = 20
_WARNING = re.compile("warn|deprecat", re.IGNORECASE)
_LONGEST_WARNING = 500


def kept(file: Path, mask: Callable[[str], str], margin: int) -> bytes:
    """A cut could leave part of a value unmasked, so `margin` more characters go on each side of it."""
    with file.open("rb") as stream:
        if (size := file.stat().st_size) <= KEPT:
            return os.fsencode(mask(os.fsdecode(stream.read(KEPT))))
        head = mask(os.fsdecode(stream.read(KEPT // 2)))
        stream.seek(size - KEPT // 2)
        tail = mask(os.fsdecode(stream.read(KEPT // 2)))
    gap = f"\n[about {size - KEPT:,} bytes were not kept]\n"
    head, tail = head[: max(0, len(head) - margin)], tail[margin:]
    # Nor can a password be told in a URL that is cut.
    return os.fsencode(re.sub(r"://\S{,500}\Z", "", head) + gap + re.sub(r"\A\S{,500}[@&]", "", tail))


def last_lines(log: bytes) -> str:
    return "\n".join(log[-SHOWN:].decode(errors="replace").rstrip().splitlines()[-LAST_LINES:])


def shown(log: bytes) -> str:
    text = log.decode(errors="replace").rstrip()
    if len(text) <= SHOWN:
        return text
    warnings = [line[:_LONGEST_WARNING] for line in text[:-SHOWN].splitlines() if _WARNING.search(line)]
    return "\n".join([*warnings[:MOST_WARNINGS], "...", text[-SHOWN:]])
