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


def files_being_written(ancestor: int, but: int = 0) -> set[str]:
    """Returns the files that a process's descendants have open or mapped for writing."""
    return {file for pid in _listed(ancestor) if pid != but for file in _being_written(pid)}


def at_work() -> list[str]:
    """Names the orphans that may have more to do. A server has not, nor a timer or a pool's idle worker."""
    children, names = _children(), set()
    for orphan in children[os.getpid()]:
        files = (file for pid in (orphan, *_listed(orphan, children)) for file in _being_written(pid))
        with suppress(OSError):
            words = Path(f"/proc/{orphan}/cmdline").read_bytes()
            if words and not _IDLE.search(words) and not any(file.startswith("socket:") for file in files):
                names.add(Path(os.fsdecode(words.partition(b"\0")[0])).name)
    return sorted(names)


def first_within(files: Iterable[str], outputs: Iterable[Path | str]) -> str:
    tops = tuple(f"{os.path.realpath(output)}/" for output in outputs)
    return min((file for file in files if f"{file}/".startswith(tops) and Path(file).is_file()), default="")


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
