"""What a trace shows. Each path in it is real: only its last part may be a link."""

import io
import os
import stat
from dataclasses import dataclass, field

from ipubuild.core import observed

BYTECODE = "__pycache__"
PROCESSOR = "processor"  # The name of a fact.
# A path's kind, and then what any change to it would alter. It may be cut short, to ignore the rest.
Status = tuple[str | int, ...]
MISSING: Status = ("missing",)
CREATED: Status = ("created",)  # The stage made it as it opened it, so it is as good as an empty file.
Listing = dict[str, str]  # The kind of each name.


@dataclass
class Accesses:
    examined: set[str] = field(default_factory=set)  # By any call that tells of the path, even if absent.
    read: set[str] = field(default_factory=set)  # Those of them that were opened or run.
    started: set[str] = field(default_factory=set)  # Those that were run.
    written: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    moved: set[str] = field(default_factory=set)  # All below these may have been read under another name.
    passed: dict[str, set[str]] = field(default_factory=dict)  # Links and folders, and where they led.
    opened_itself: set[str] = field(default_factory=set)  # By the first process, and not by its children.
    # Outside the stage's place, as they were before the first call on them went on:
    statuses: dict[str, Status] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # Those that a later call found otherwise.
    contents: dict[str, str] = field(default_factory=dict)  # The digests of those that it went on to write.
    temporary: set[str] = field(default_factory=set)  # Made in the working folder as `mkstemp` does.
    # By thread: the files whose times it asked for, and that it did not go on to open.
    compared: dict[int, set[str]] = field(default_factory=dict)
    used_its_place: bool = False
    libraries: set[str] = field(default_factory=set)  # The names under which shared libraries were opened.
    facts: set[str] = field(default_factory=set)  # Those that are about no path, by name.
    servers: set[str] = field(default_factory=set)  # Those that it tried to reach, and did not start.
    filled: str = ""  # A folder whose disk was nearly full when it removed something there.
    doubt: str = ""  # Why this may not be all.
    on_import: "Accesses | None" = None  # For a function: what the import of its module accounts for.

    def include(self, earlier: "Accesses") -> None:
        """Adds what a process had seen before it was forked."""
        self.changed |= {
            path for path, was in earlier.statuses.items() if self.statuses.get(path, was) != was
        }
        for name, theirs in vars(earlier).items():
            if isinstance(theirs, set | dict):
                setattr(self, name, getattr(self, name) | theirs)
        self.doubt = self.doubt or earlier.doubt

    def has_changed(self, path: str) -> bool:
        """Says whether a path is not as it was first found."""
        if path in self.changed or (path in self.listings and self.listings[path] != listing_of(path)):
            return True
        if path in self.contents:  # All that it found in between was its own doing.
            return status_of(path)[:3] != self.statuses[path][:3] or digest_of(path) != self.contents[path]
        return path in self.statuses and not matches(self.statuses[path], status_of(path))


def status_of(path: str) -> Status:
    try:
        status = os.lstat(path)
        if stat.S_ISREG(mode := status.st_mode):
            return "file", status.st_size, mode, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        if stat.S_ISLNK(mode):
            return "link", os.readlink(path)  # noqa: PTH115
    except (FileNotFoundError, NotADirectoryError):
        return MISSING
    except OSError:
        return ("unreadable",)
    return "folder" if stat.S_ISDIR(mode) else "pipe" if stat.S_ISFIFO(mode) else "special", mode


def digest_of(path: str) -> str:
    import hashlib

    try:
        with io.FileIO(path) as file:
            return hashlib.file_digest(file, "blake2b").hexdigest()
    except OSError:
        return os.urandom(8).hex()


def matches(first: Status, now: Status) -> bool:
    if first == CREATED:
        return now == MISSING or now[:2] == ("file", 0)
    return now[: len(first)] == first


def listing_of(folder: str) -> Listing:
    """It leaves out the files that come with use: Python's bytecode, and doit's and ipubuild's notes."""
    try:
        return {name: kind for name, kind in observed.entries(folder).items() if not is_bookkeeping(name)}
    except OSError:
        return {}


def is_bookkeeping(name: str) -> bool:
    return name in (BYTECODE, "last-run.json", ".snapshots") or name.startswith(".doit.db")


def is_kernels(path: str) -> bool:
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
