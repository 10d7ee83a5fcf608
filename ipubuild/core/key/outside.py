"""How things outside a command's folder stand now, as text for a manifest."""

import os
import stat
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ipubuild.core.key.hashing import Hasher, stamp_of
from ipubuild.core.key.labels import shown

ABSENT = "absent"
LOADER_CACHE = "/etc/ld.so.cache"


class Outside:
    def __init__(self, hasher: Hasher, environ: Mapping[str, str]) -> None:
        self._hasher, self._environ = hasher, environ

    @cached_property
    def strace(self) -> tuple[str, str]:
        """Its path, or else why commands cannot be traced."""
        from ipubuild.core.processes import strace

        return strace.find(self._environ)

    def state(self, fact: str) -> str:
        kind, _, subject = fact.partition(" ")
        try:
            if kind == "library":
                return _in_loader_cache(subject)
            if kind in ("outside", "listing") and subject.startswith("/") and not is_kernels(subject):
                return self._path(subject) if kind == "outside" else self._listing(subject)
        except (FileNotFoundError, NotADirectoryError):
            self._hasher.stamps[subject] = ""
            return ABSENT
        except (OSError, ValueError):
            return "unreadable"
        return ("no" if self.strace[0] else "yes") if fact == "untraced" else ABSENT

    def _path(self, path: str) -> str:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            self._hasher.stamps[path] = None
            return f"link to {os.readlink(path)}"  # noqa: PTH115
        if not stat.S_ISREG(status.st_mode):
            return f"folder {_permissions(path, status)}" if stat.S_ISDIR(status.st_mode) else "special"
        try:
            is_bytecode = path.endswith(".pyc") and "/__pycache__/" in path
            digest = (self._hasher.bytecode if is_bytecode else self._hasher.digest)(path, status)
        except PermissionError:  # It can still be examined, and perhaps run.
            return f"{status.st_size} bytes, dated {status.st_mtime_ns}, {_permissions(path, status)}"
        return f"#{digest} {_permissions(path, status)}"

    def _listing(self, path: str) -> str:
        self._hasher.stamps[path] = stamp_of(os.stat(path))  # noqa: PTH116
        with os.scandir(path) as entries:
            kinds = {each.name: [each.is_symlink(), each.is_dir(follow_symlinks=False)] for each in entries}
        return shown(kinds, limit=0)


def is_kernels(path: str) -> bool:
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def _permissions(path: str, status: os.stat_result) -> str:
    """Its mode, and what that denies this user. Owners differ between machines, and are left out."""
    mode = status.st_mode & 0o777
    if mode in (0o644, 0o755):
        return f"{mode:o}"
    rights = {"read": os.R_OK, "run": os.X_OK} if mode & 0o111 else {"read": os.R_OK}
    return f"{mode:o}" + "".join(
        f", no {name}" for name, right in rights.items() if not os.access(path, right)
    )


def _in_loader_cache(library: str) -> str:
    """The cache names every library on the machine, so only the folders that it gives for this one count."""
    before = Path(LOADER_CACHE).read_bytes().split(os.fsencode(f"/{library}\0"))[:-1]
    folders = [os.fsdecode(text[text.rfind(b"\0") + 1 :]) for text in before]
    return " ".join(f"in /{folder.partition('/')[2]}" for folder in folders) or ABSENT
