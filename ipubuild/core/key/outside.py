"""How things outside a stage's place stand now, as text for a manifest."""

import os
import stat
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.key.hashing import Hasher
from ipubuild.core.key.labels import shown
from ipubuild.core.key.working_folder import ABSENT
from ipubuild.core.observed import stamp_of
from ipubuild.core.trace.accesses import BYTECODE, PROCESSOR, Accesses, is_kernels, listing_of

LOADER_CACHE = "/etc/ld.so.cache"
# The subject of a fact may start at one of these.
ANCHORS = {"{environment}": sys.prefix, "{python}": sys.base_prefix}


class Outside:
    def __init__(self, hasher: Hasher, environ: Mapping[str, str], root: Path) -> None:
        self._hasher, self._environ, self._root = hasher, environ, root

    def state(self, fact: str) -> str:
        kind, _, subject = fact.partition(" ")
        if kind == "variable":  # By digest alone, as it may be a secret.
            observed.variable(subject)
            return shown(self._environ.get(subject), limit=0)
        if kind == "checkout":
            return shown(observed.real(self._root), limit=0)
        if kind == "home":
            return ABSENT if (home := observed.home()) is None else shown(home, limit=0)
        if kind == PROCESSOR:
            return processor()
        path = subject if subject[:1] == "/" or kind == "loader" else self._located(subject)
        return self._state(kind, subject, self._twin(path))

    def in_tool(self, kind: str, path: str) -> str:
        """Returns the state of a fact whose subject starts at a tool's anchor."""
        return self._state(kind, "", self._twin(path))

    def _twin(self, path: str) -> str:
        return tree.twin(path) if (tree := self._hasher.work_tree) else path

    def refuse_work_tree(self, found: Accesses) -> None:
        """Fails if a base's stage looked at something in the work tree that the revision has otherwise."""
        if not (tree := self._hasher.work_tree):
            return
        for path in sorted(found.examined.union(found.written, found.listed)):
            kinds = ["outside", "listing"] if path in found.listed else ["outside"]
            if (twin := tree.twin(path)) == path or BYTECODE in path:
                continue
            if any(self._state(kind, "", path) != self._state(kind, "", twin) for kind in kinds):
                raise tree.refusal(path)

    def _state(self, kind: str, subject: str, path: str) -> str:
        try:
            if kind == "loader":
                return _in_loader_cache(subject, self._path(LOADER_CACHE, has_mode=False))
            if kind in ("outside", "project", "listing") and not is_kernels(path):
                return self._listing(path) if kind == "listing" else self._path(path, subject[:1] == "/")
        except (FileNotFoundError, NotADirectoryError):
            self._hasher.stamps[path] = ""
        except (OSError, ValueError):
            return "unreadable"
        return ABSENT

    def _located(self, subject: str) -> str:
        start, slash, rest = subject.partition("/")
        if start in ANCHORS:
            return observed.real(ANCHORS[start]) + slash + rest
        return os.path.normpath(f"{observed.real(self._root)}/{subject}")

    def _path(self, path: str, has_mode: bool) -> str:
        """In a checkout or an environment, a mode shows only the umask of whoever made it."""
        status = observed.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            self._hasher.stamps[path] = None
            return f"link to {observed.readlink(path)}"
        mode = _permissions(path, status) if has_mode else "755" if status.st_mode & stat.S_IXUSR else "644"
        if not stat.S_ISREG(status.st_mode):
            return f"folder {mode}" if stat.S_ISDIR(status.st_mode) else "special"
        try:
            return f"#{self._hasher.digest(path, status)} {mode}"
        except PermissionError:  # It can still be examined, and perhaps run.
            return f"{status.st_size} bytes, dated {status.st_mtime_ns}, {mode}"

    def _listing(self, path: str) -> str:
        self._hasher.stamps[path] = stamp_of(observed.stat(path))
        names = listing_of(path)
        if path == observed.real(self._root):  # The first build makes it.
            names.pop("build", None)
        return shown(names, limit=0)


@cache
def processor() -> str:
    """Stands for the processor's model and features. If none are listed, it stands for this machine."""
    return shown(observed.processor() or sorted(os.uname()), limit=0)


def _permissions(path: str, status: os.stat_result) -> str:
    """Its mode, and what that denies this user. Owners differ between machines, and are left out."""
    mode = status.st_mode & 0o777
    if mode in (0o644, 0o755):
        return f"{mode:o}"
    rights = {"read": os.R_OK, "run": os.X_OK} if mode & 0o111 else {"read": os.R_OK}
    return f"{mode:o}" + "".join(
        f", no {name}" for name, right in rights.items() if not os.access(path, right)
    )


@cache
def _in_loader_cache(library: str, _state_of_the_cache: str) -> str:
    """The cache names every library on the machine, so only the folders that it gives for this one count."""
    before = Path(LOADER_CACHE).read_bytes().split(os.fsencode(f"/{library}\0"))[:-1]
    folders = [os.fsdecode(text[text.rfind(b"\0") + 1 :]) for text in before]
    return " ".join(f"in /{folder.partition('/')[2]}" for folder in folders) or ABSENT
