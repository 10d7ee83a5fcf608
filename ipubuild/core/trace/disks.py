"""Tells whether a full disk may have decided how a run ended. The tracer sees no call's result."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Bytes. A file system refuses a write before it is quite full, and a tool that fails may tidy up a little.
FULL, NEARLY_FULL = 64 << 10, 16 << 20
CRAMPED = 256 << 20  # With less than this, a failure may have come of a file that left no sign.
_COMPLAINT = re.compile("No space left on device|Disk quota exceeded|disk is full")
_LAST_LINES = 3


def full_among(paths: Iterable[Path | str], margin: int) -> str:
    """Returns a folder whose disk has no more room than the margin, of those that these lie in."""
    for folder in sorted({os.path.dirname(path) for path in paths}):  # noqa: PTH120
        with suppress(OSError):
            disk = os.statvfs(folder)
            blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
            is_full = (disk.f_blocks and blocks * disk.f_frsize <= margin) or (
                disk.f_files and not disk.f_favail
            )
            if is_full and not disk.f_flag & os.ST_RDONLY:
                return folder
    return ""


def complaint(text: str) -> str:
    """Only a log's end counts, since a test suite may provoke the error on purpose."""
    found = _COMPLAINT.search("\n".join(text.rstrip().splitlines()[-_LAST_LINES:]))
    return found[0] if found else ""
