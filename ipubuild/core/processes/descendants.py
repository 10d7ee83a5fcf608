"""Finds and ends all that this process started, directly or not."""

import ctypes
import os
import re
import signal
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

GRACE = 3.0  # Seconds between SIGTERM and SIGKILL.
_POLL_EVERY = 0.002
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """On Linux, even a daemon that has left its parent and its session then stays a descendant."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def have_ended(within: float = 0) -> bool:
    """Reaps them as they end, for at most this many seconds."""
    deadline = time.monotonic() + within
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_EVERY)
    return True


def send(number: signal.Signals) -> bool:
    """Whether it reached any of them."""
    reached = False
    for pid in _listed(os.getpid()):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            reached = True
    return reached


def kill_after(seconds: float) -> None:
    """Returns once they have all gone, bar any that this user may not signal."""
    while not have_ended(seconds) and send(signal.SIGKILL):
        seconds = 10 * _POLL_EVERY


def files_being_written(ancestor: int, but: int = 0) -> set[str]:
    """Returns the files and sockets that a process's descendants have open or mapped for writing."""
    files: set[str] = set()
    for process in (Path(f"/proc/{pid}") for pid in _listed(ancestor) if pid != but):
        with suppress(OSError):
            files.update(
                re.findall(r"^\S+ .w.s [^/\n]*(/.*)", os.fsdecode((process / "maps").read_bytes()), re.M)
            )
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    files.update([str(link.readlink())] if link.lstat().st_mode & stat.S_IWUSR else [])
    return files


def first_within(files: Iterable[str], outputs: Iterable[Path | str]) -> str:
    tops = tuple(f"{os.path.realpath(output)}/" for output in outputs)
    return min((file for file in files if f"{file}/".startswith(tops) and Path(file).is_file()), default="")


def _listed(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found
