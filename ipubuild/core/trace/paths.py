"""Works out where each path that a stage uses leads, and notes how it stood before the call went on."""

import os
import time
from collections.abc import Sequence

from ipubuild.core.trace.accesses import (
    CREATED,
    MISSING,
    Accesses,
    Status,
    digest_of,
    is_kernels,
    listing_of,
    matches,
    status_of,
)

MOST_LINKS = 40  # As in Linux.
SECOND = 10**9
_LARGEST_TO_COMPARE = 64 << 20
_CLOCK_REALTIME_COARSE = 5  # Linux dates files by it.

Way = tuple[str, Sequence[str]]  # A real path, and each link and each folder left by `..` on the way there.


class Paths:
    def __init__(self, found: Accesses, place: str, ignored: Sequence[str]) -> None:
        """Of the stage's place only the working folder matters. Nothing in the `ignored` folders does."""
        self._found, self._work = found, f"{place}/work/"
        self._own = tuple(f"{folder}/" for folder in (place, *ignored))
        self._made: set[str] = set()  # All that is at or below these has come from the stage alone.
        self._new_folders: set[str] = set()  # Those of them that it would have used if they had been there.
        self._folders: dict[str, Way] = {"": ("", [])}  # What `_walk` gave for each.
        self._redirected: set[str] = set()  # Where the stage has made, moved or removed a link or a folder.

    def resolve(self, thread: int, path: str, follows: bool) -> tuple[str, Status]:
        """Returns the real path and its status, and notes each link on the way."""
        folder, _, name = path.rpartition("/")
        known = self._folders.get(folder) or self._way_to(thread, folder)
        real, passed = f"{known[0]}/{name}", known[1]
        status = status_of(real)
        if name in ("", ".", "..") or (follows and status[0] == "link"):
            real, more = self._walk(thread, known[0], name)
            real, passed = real or "/", [*passed, *more]
            status = status_of(real)
        for each in passed:
            if ends := self._found.passed.get(each):
                ends.add(real)
            elif self._note(each, status_of(each)):
                self._found.passed[each] = {real}
        return real, status

    def examine(self, real: str, status: Status) -> bool:
        """Returns whether the path is one that the key may need."""
        if is_noted := self._note(real, status):
            self._found.examined.add(real)
        return is_noted

    def read(self, real: str, status: Status) -> None:
        if self.examine(real, status):
            self._found.read.add(real)

    def list(self, folder: str) -> None:
        if self._maker(folder):
            self._may_have_existed(folder)
        elif self.examine(folder, status_of(folder)):
            self._found.listed.add(folder)
            now = {} if self.is_own(folder) else listing_of(folder)
            if self._found.listings.setdefault(folder, now) != now:
                self._found.changed.add(folder)

    def write(self, real: str, status: Status, is_whole: bool = False) -> None:
        """With `is_whole`, nothing of the old content is left. A write outside tells only if it fails."""
        if f"{real}/".startswith(self._work):
            self.examine(real, status)
        elif self.is_own(real) or is_kernels(real) or self._maker(real):
            return
        elif status == MISSING and (above := status_of(parent := os.path.dirname(real)))[0] != "folder":  # noqa: PTH120
            self.examine(parent, above)
            return
        elif is_whole and status[0] != "pipe":
            self._made.add(real)
        self._alter(real, status)

    def open_or_create(self, real: str, status: Status) -> None:
        """For a file that is opened to be read, as a lock or a database is."""
        is_new = status == MISSING and os.path.isdir(os.path.dirname(real))  # noqa: PTH112, PTH120
        self.read(real, CREATED if is_new and real not in self._found.statuses else status)

    def create(self, real: str, status: Status, is_temporary: bool = False) -> None:
        """For a call that fails if the path exists."""
        if status != MISSING:
            self.examine(real, status)
        else:
            self._found.temporary.update([real] if is_temporary else [])
            self.write(real, status, is_whole=True)

    def make_link(self, real: str, status: Status) -> None:
        self.redirect(real)
        self.create(real, status)

    def make_folder(self, real: str, status: Status) -> None:
        was_made = self._maker(real)
        self.create(real, status)
        if not was_made and real in self._made:
            self._new_folders.add(real)

    def remove(self, real: str, status: Status, is_moved: bool = False) -> None:
        if status[0] == "link":
            self.redirect(real)
        if not self.examine(real, status) or status == MISSING:
            return
        if is_moved:
            self._found.moved.add(real)
        elif status[0] == "folder":  # It goes only if it is empty.
            self.list(real)
        self._alter(real, status)
        if self._found.statuses.get(real, MISSING)[0] in ("folder", "link"):  # No time would show its return.
            self._found.changed.add(real)

    def link_to(self, real: str, status: Status) -> None:
        """A new hard link moves the file's ctime, and changes nothing else."""
        self.read(real, status)
        if (first := self._found.statuses.get(real, MISSING))[0] == "file":
            self._found.statuses[real] = first[:5]

    def redirect(self, real: str) -> None:
        """Notes that the paths through this one may now lead elsewhere."""
        self._redirected.add(real)
        self._folders = {"": ("", [])}

    def is_own(self, real: str) -> bool:
        return f"{real}/".startswith(self._own)

    def is_made(self, real: str) -> bool:
        return self.is_own(real) or bool(self._maker(real))

    def _alter(self, real: str, status: Status) -> None:
        """A file that the stage has looked at may get the same bytes again, as a tool's cache does."""
        found = self._found
        is_as_found = real not in found.written and found.statuses.get(real) == status
        if is_as_found and status[0] == "file" and int(status[1]) <= _LARGEST_TO_COMPARE:
            found.contents[real] = digest_of(real)
        found.written.add(real)

    def _note(self, real: str, status: Status) -> bool:
        found = self._found
        if (first := found.statuses.get(real)) is not None:
            if first != status and not matches(first, status) and real not in found.written:
                found.changed.add(real)
            return True
        if self._maker(real):
            if status == MISSING:
                self._may_have_existed(real)
            return False
        if f"{real}/".startswith(self._own):
            return f"{real}/".startswith(self._work)
        if is_kernels(real):
            return False
        if real in found.written:  # It has added to the file, so the next run would find more there.
            found.changed.add(real)
        found.statuses[real] = _settled(real, status) if status[0] == "file" else status
        return True

    def _may_have_existed(self, real: str) -> None:
        """Notes that a folder was absent, once the stage has made it and then looks for something in it."""
        if (folder := self._maker(real)) in self._new_folders:
            self._found.statuses.setdefault(folder, MISSING)
            self._found.examined.add(folder)

    def _maker(self, path: str) -> str:
        """Returns the path at or above this one that the stage made, if there is one."""
        return _top_among(path, self._made) if self._made else ""

    def _way_to(self, thread: int, folder: str) -> Way:
        """Remembers it, unless the stage has changed it. Such a call may not have taken effect yet."""
        start = folder
        while start not in self._folders:
            start = start[: start.rfind("/")]
        real, passed = self._folders[start]
        real, more = self._walk(thread, real, folder[len(start) :])
        if not any(is_kernels(each) or _top_among(each, self._redirected) for each in (real, *more)):
            self._folders[folder] = real, [*passed, *more]
        return real, [*passed, *more]

    def _walk(self, thread: int, real: str, path: str) -> Way:
        """Goes from a real folder along a path."""
        passed, pending, links = [], path.split("/")[::-1], 0
        while pending:
            if (part := pending.pop()) == "..":
                passed += [real] if real else []
                real = real.rpartition("/")[0]
            elif part and part != ".":
                parent, real = real, f"{real}/{part}"
                if links < MOST_LINKS and (target := _target(thread, real)):
                    links += 1
                    passed.append(real)
                    real = "" if target[0] == "/" else parent
                    pending += target.split("/")[::-1]
        return real, passed


def _top_among(path: str, tops: set[str]) -> str:
    while path and path not in tops:
        path = path[: path.rfind("/")]
    return path


def _target(thread: int, path: str) -> str:
    if path in ("/proc/self", "/proc/thread-self"):
        return str(thread)
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:
        return ""


def _settled(path: str, status: Status) -> Status:
    """Waits out the clock's tick if the file has just changed, so that another change must move its ctime."""
    changed = int(status[5])
    tick = 2 * SECOND if changed % SECOND == 0 else 1
    if not 0 < changed + tick - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= tick + SECOND // 50:
        return status
    while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < changed + tick:
        time.sleep(0.001)
    return status if status_of(path) == status else ("changing",)
