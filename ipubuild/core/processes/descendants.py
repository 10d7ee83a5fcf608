"""Finds and ends all that this process started, directly or not."""

import ctypes
import os
import re
import signal
import stat
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

GRACE = 3.0  # Seconds between SIGTERM and SIGKILL.
_POLL_EVERY = 0.002
_PR_SET_CHILD_SUBREAPER = 36
_IDLE = re.compile(rb"^(\S*/)?sleep\0|\b(multiprocessing|loky)\.")  # In a command line.
_SHARED_MAP = re.compile(r"^\S+ .w.s [^/\n]*(/.*)", re.MULTILINE)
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


class Activity:
    """What a process's descendants are doing at one moment."""

    def __init__(self, ancestor: int, worker: int = 0) -> None:
        """`worker` is the descendant that asks. Its own files count only if it has other threads."""
        self._children, is_alone = _children(), threading.active_count() == 1
        listed = _listed(ancestor, self._children)
        self._files = {pid: _being_written(pid) for pid in listed if pid != worker or not is_alone}
        self._heads = {pid for parent in (ancestor, worker) for pid in self._children.get(parent, ())}
        self._heads &= set(listed) - {worker}

    def unfinished(self, outputs: Iterable[Path | str]) -> str:
        """Says what may have more to write to these outputs, if anything does."""
        tops = tuple(f"{os.path.realpath(output)}/" for output in outputs)
        for pid, files in self._files.items():
            for file in files:
                if f"{file}/".startswith(tops) and Path(file).is_file():
                    return f"{_program(pid)} still had {Path(file).name} open for writing"
        return next(
            (f"{_program(pid)} was still running" for pid in self._heads if not self._is_idle(pid)), ""
        )

    def _is_idle(self, pid: int) -> bool:
        """Says whether it has ended, or is a server, a timer or a pool's worker."""
        files = (file for each in (pid, *_listed(pid, self._children)) for file in self._files[each])
        return (
            not (words := _words(pid))
            or bool(_IDLE.search(words))
            or any("socket:" in each for each in files)
        )


def _words(pid: int) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def _program(pid: int) -> str:
    return Path(os.fsdecode(_words(pid).partition(b"\0")[0])).name


def _being_written(pid: int) -> set[str]:
    process, files = Path(f"/proc/{pid}"), set[str]()
    with suppress(OSError):
        files.update(_SHARED_MAP.findall(os.fsdecode((process / "maps").read_bytes())))
        for link in (process / "fd").iterdir():
            with suppress(OSError):
                files.update([str(link.readlink())] if link.lstat().st_mode & stat.S_IWUSR else [])
    return files


def _listed(ancestor: int, children: dict[int, list[int]] | None = None) -> list[int]:
    children = dict(children or _children())
    found = [*children.pop(ancestor, [])]
    for pid in found:
        found += children.pop(pid, [])
    return found


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(folder.name))
    return children
