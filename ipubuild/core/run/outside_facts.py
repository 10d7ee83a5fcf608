"""Turns what a stage was seen to look at outside its place into facts for its key. See key/facts.py."""

import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import listed
from ipubuild.core.key import facts
from ipubuild.core.key.content import parents_of
from ipubuild.core.key.outside import LOADER_CACHE
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.run.protocol import Reads
from ipubuild.core.store.records import DOUBT
from ipubuild.core.trace.accesses import BYTECODE, Accesses, is_bookkeeping, status_of

USERS = "/etc/passwd"
# They differ from one machine to the next, and say only who its users and its neighbours are.
HOST_FILES = {LOADER_CACHE, USERS, "/etc/group", "/etc/nsswitch.conf"}
HOST_FILES |= {"/etc/gai.conf", "/etc/host.conf", "/etc/hosts", "/etc/resolv.conf"}
_PROMISE = " To promise that a stage reads only what it declares, set trace = false."
_OWN_CACHE = " It wrote there itself. If that is a tool's cache, turn it off or move it to scratch."
JAVA_COUNTERS = "/tmp/hsperfdata_"  # Every JVM writes there, and looks at the others' files.


class OutsideFacts:
    """For one run. It gathers the names of the facts, and then works out how they stand."""

    def __init__(self, stage: Stage, job: Job, found: Accesses, workspace: Workspace) -> None:
        self._stage, self._job, self._found, self._workspace = stage, job, found, workspace
        self.names: set[str] = set()
        self._used: set[str] = set()  # The paths that the facts are about.
        self._bytecode = _bytecode(found)

    def paths(self, is_covered: Callable[[str], bool], ends: Iterable[Path | str]) -> list[str]:
        """Returns the paths that need a fact. What only lies on the way to the `ends` decides nothing."""
        found = self._found
        on_the_way = {"/"}.union(
            *({end, *parents_of(end)} for end in (str(each).rstrip("/") for each in ends))
        )
        left_out = HOST_FILES.union(self._bytecode, *(found.passed.get(link, ()) for link in HOST_FILES))

        def is_outside(path: str) -> bool:
            is_left_out = path in left_out or path.startswith(JAVA_COUNTERS)
            is_left_out |= path not in found.read and is_bookkeeping(path.rpartition("/")[2])
            return path in found.statuses and not is_left_out and not is_covered(path)

        def matters(path: str) -> bool:
            if not is_outside(path):
                return False
            return path not in on_the_way or path in found.listed or found.statuses[path][0] != "folder"

        examined = set(filter(matters, found.examined))
        passed = [
            path
            for path, led_to in found.passed.items()
            if is_outside(path) and (path not in on_the_way or not examined.isdisjoint(led_to))
        ]
        return sorted(examined.union(passed))

    def add(self, path: str, subjects: Iterable[str]) -> None:
        """Adds the facts about a path, under each of the names that may stand for it on another machine."""
        self._used.add(path)
        for subject in subjects:
            self.names.add(f"{'outside' if subject[0] in '/{' else 'project'} {subject}")
            self.names.update([f"listing {subject}"] if path in self._found.listed else [])

    def add_places(self, paths: Iterable[str]) -> None:
        """A tool finds things by where it lies. If it read any near it, one elsewhere will not do."""
        near, real = "".join(f"\0{path}/" for path in paths), self._workspace.real
        starts = [real(self._workspace.root), real(Path(os.path.expanduser("~")))]  # noqa: PTH111

        def has_neighbours(place: Path) -> bool:
            # Tools search upward from the stage's place, so what lies in /tmp itself is no neighbour.
            depth = len(base.parts) + 1 if place.is_relative_to(base := self._workspace.places) else 2
            folder = next(filter(place.is_relative_to, [*starts, Path(*place.parts[:depth])]))
            return f"\0{folder}/".replace("//", "/") in near

        for name, places in self._job.places.items():
            if any(has_neighbours(each) or has_neighbours(real(each)) for each in places):
                self.names.add(f"place {name}")
        if USERS in self._found.read and (home := observed.home()) is not None and f"\0{home}/" in near:
            self.names.add("home")

    def add_links_in_tools(self, tools: dict[str, str]) -> None:
        """A tool's digest has what its links lead to, but not where that lies."""
        links = [path for path, status in self._found.statuses.items() if status[0] == "link"]
        for name, folder in tools.items():
            self.names.update(
                f"link {name}/{path[len(folder) :]}" for path in links if path.startswith(folder)
            )

    def servers(self) -> list[str]:
        """Returns those that it reached and did not start. Whatever is behind a named pipe is one."""
        found = self._found
        pipes = [path for path in self._used & found.read if found.statuses[path][0] == "pipe"]
        return sorted([*found.servers, *pipes])

    def reads(self) -> Reads:
        found, stage = self._found, self._stage
        if LOADER_CACHE in found.read:
            self._used.add(LOADER_CACHE)
            self.names.update(f"loader {name}" for name in found.libraries if name != "ld.so.cache")
        states = facts.now(self._job, self.names, self._workspace)
        # Looked at again only now, a path that is still as it was first found had that state all along.
        changed = sorted(filter(found.has_changed, self._used))
        left = [status_of(path) for path in self._used & found.written]  # An empty file is only a lock.
        if found.doubt:
            reads = in_doubt(stage, f"its trace may lack something, as {found.doubt}", _PROMISE)
        elif (servers := self.servers()) and not stage.has_network:
            why = f"it asked a server that it did not start ({listed(servers, 3)})"
            reads = in_doubt(stage, why, " If no answer can change the result, set network = true.")
        elif changed:
            advice = _OWN_CACHE if found.written.intersection(changed) else ""
            reads = in_doubt(
                stage, f"{listed(list(map(self._shown, changed)), 3)} changed while it ran", advice
            )
        else:
            reads = Reads({})
        return reads._replace(
            facts=states | reads.facts,
            keeps_state=any(each[0] == "folder" or (each[0] == "file" and each[1]) for each in left),
        )

    def _shown(self, path: str) -> str:
        return self._workspace.hasher.shown(Path(path))


def in_doubt(stage: Stage, why: str, advice: str = "") -> Reads:
    """This build uses the result, and no key will ever match it."""
    warning = f"{stage.name} is not cached, and will run again: {why}.{advice}"
    return Reads({DOUBT: why, "run": f"#{os.urandom(16).hex()}"}, warning, why)


def untraced(stage: Stage, why: str) -> Reads:
    warning = (
        f"The tracer cannot run here, as {why}. So traced stages run in every build, and are not shared."
    )
    return in_doubt(stage, f"there was no tracer, as {why}")._replace(warning=warning + _PROMISE)


def _bytecode(found: Accesses) -> set[str]:
    """Returns the caches of bytecode that only stand for sources, and counts those sources as read."""
    transparent = set()
    for path in found.statuses:
        folder, cache, name = path.partition(f"/{BYTECODE}")
        if not cache or folder + cache in found.listed:
            continue
        source = f"{folder}{name.partition('.')[0]}.py"
        if not name or (
            ".pyc" in name and source in found.statuses and not _may_be_stale(path, source, found)
        ):
            transparent.add(path)
        if source in found.statuses and path in found.read:
            found.read.add(source)
    return transparent


def _may_be_stale(bytecode: str, source: str, found: Accesses) -> bool:
    """Says whether Python accepted bytecode that is older than the last change to its source."""
    if (status := found.statuses[bytecode])[0] != "file" or found.has_changed(bytecode):
        return False
    with suppress(OSError, struct.error):
        if (now := os.stat(source)).st_ctime_ns > int(status[-1]):  # noqa: PTH116
            with Path(bytecode).open("rb") as file:
                flags, dated, size = struct.unpack("<4xIII", file.read(16))  # PEP 552 has the header.
            return flags == 1 or (flags, dated, size) == (0, int(now.st_mtime) % 2**32, now.st_size % 2**32)
    return False
