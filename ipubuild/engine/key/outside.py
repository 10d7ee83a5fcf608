"""How things outside a command's folder stand now, as text for a manifest."""

import os
import stat
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ipubuild.engine.key.hashing import Hasher
from ipubuild.engine.key.labels import shown

ABSENT = "absent"
LOADER_CACHE = "/etc/ld.so.cache"


class Outside(dict[str, str]):
    """The state of each fact, by its name, as this build first or last found it."""

    def __init__(self, hasher: Hasher, environ: Mapping[str, str]) -> None:
        self._hasher, self._environ = hasher, environ

    def __missing__(self, name: str) -> str:
        return self.afresh(name)

    @cached_property
    def strace(self) -> tuple[str, str]:
        """Its path, or else why commands cannot be traced."""
        from ipubuild.processes import strace

        return strace.find(self._environ)

    def afresh(self, name: str) -> str:
        kind, _, subject = name.partition(" ")
        try:
            if kind == "library":
                state = _in_loader_cache(subject)
            elif kind in ("outside", "listing") and subject.startswith("/") and not is_kernels(subject):
                state = self._path(subject) if kind == "outside" else _listing(subject)
            elif name == "untraced":
                state = "no" if self.strace[0] else "yes"
            else:
                state = ABSENT
        except (FileNotFoundError, NotADirectoryError):
            state = ABSENT
        except (OSError, ValueError):
            state = "unreadable"
        self[name] = state
        return state

    def _path(self, path: str) -> str:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return f"link to {os.readlink(path)}"  # noqa: PTH115
        if not stat.S_ISREG(status.st_mode):
            return "folder" if stat.S_ISDIR(status.st_mode) else "special"
        try:
            digest = self._hasher.digest(path, status)
        except PermissionError:  # It can still be examined, and perhaps run.
            return f"unreadable, of {status.st_size} bytes, dated {status.st_mtime_ns}"
        return f"#{digest}{' executable' if status.st_mode & stat.S_IXUSR else ''}"


def is_kernels(path: str) -> bool:
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def _listing(path: str) -> str:
    with os.scandir(path) as entries:
        kinds = {each.name: [each.is_symlink(), each.is_dir(follow_symlinks=False)] for each in entries}
    return shown(kinds, limit=0)


def _in_loader_cache(library: str) -> str:
    """The cache names every library on the machine, so only its paths for this one count."""
    ending = os.fsencode(f"/{library}")
    paths = [text for text in Path(LOADER_CACHE).read_bytes().split(b"\0") if text.endswith(ending)]
    return " ".join(os.fsdecode(path[path.index(b"/") :]) for path in paths) or ABSENT
