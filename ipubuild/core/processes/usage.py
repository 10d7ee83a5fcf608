"""The processor time and the memory that this process's descendants use."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

_PROPORTIONAL = re.compile(r"^Pss: +(\d+) kB", re.MULTILINE)


def of_ended() -> tuple[float, int]:
    """Returns the CPU seconds of all that have ended, and the most bytes that any one of them held."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, most_held(usage)


def most_held(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held_together() -> int:
    """Returns the bytes that they hold now, with shared pages counted once. A lone one counts as 0.

    It follows the kernel's lists of children, as `descendants` reads all of /proc, too much to do so often.
    """
    pids = [str(os.getpid())]
    for pid in pids:
        with suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                pids += (thread / "children").read_text().split()
    total = 0
    for pid in pids[1:] if pids[2:] else ():
        with suppress(OSError):
            total += sum(map(int, _PROPORTIONAL.findall(Path(f"/proc/{pid}/smaps_rollup").read_text())))
    return 1024 * total
