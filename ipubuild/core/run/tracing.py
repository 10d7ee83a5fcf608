"""Turns what a command was seen to look at into the facts of its key. See key/reads.py."""

import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.files import is_environment
from ipubuild.core.key.hashing import SECOND
from ipubuild.core.key.outside import ABSENT, LOADER_CACHE, is_kernels
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.processes.strace import Call
from ipubuild.core.run.protocol import Reads, Room
from ipubuild.core.run.replay import Accesses, Replay

# They differ from one machine to the next, and nearly every program reads them. docs/tracing.md lists them.
HOST_FILES = frozenset([LOADER_CACHE, "/etc/passwd", "/etc/group", "/etc/nsswitch.conf"])
JAVA_COUNTERS = "/tmp/hsperfdata_"  # Every JVM writes there, and looks at the others' files.
_CLOCK_REALTIME_COARSE = 5  # Linux dates files by it, so it is never ahead of a later change's ctime.
_FALLBACK = "keyed on all its declared inputs, and is shared only if it states `tools`"


def untraced(stage: Stage, job: Job, fault: str) -> Reads:
    assert isinstance(stage.function, Command)
    facts = _fallback(job) | {"untraced": "yes"}
    return Reads(facts, stage.function.states_tools, f"{fault}. So each traced stage is {_FALLBACK}.", fault)


class Tracing:
    """For one run."""

    def __init__(self, stage: Stage, job: Job, room: Room, workspace: Workspace) -> None:
        assert isinstance(stage.function, Command)
        self._stage, self._command, self._job, self._room = stage, stage.function, job, room
        self._workspace = workspace
        self._has_old_scratch = bool(room.scratch and any(room.scratch.iterdir()))
        self._work, self._private = str(room.work), str(room.private)
        tools = {name: path for name, path in job.places.items() if name != "program"}
        self._tools = {name: f"{os.path.realpath(path)}/" for name, path in tools.items()}
        self._covered = (f"{self._private}/", *self._tools.values())
        # What merely lies on the way to these is not the same for everyone, and decides nothing.
        ends = [Path(self._private), *tools.values(), *map(Path, self._tools.values())]
        self._on_the_way = {str(folder) for end in ends for folder in (end, *end.parents)}
        self._started = time.time_ns()

    def begin(self) -> None:
        """Waits out the clock's tick, so that a ctime tells whether a change came before the command."""
        while 0 <= self._started - (now := time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)) < SECOND:
            time.sleep(0.001)
        self._started = now

    def reads(self, calls: list[Call], doubt: str) -> Reads:
        found = self._replay().follow(calls)
        outside = self._outside(found)
        self._refuse_undeclared(found.read.intersection(outside))
        names = [f"outside {path}" for path in outside]
        names += [f"listing {path}" for path in found.listed if self._is_outside(path)]
        if LOADER_CACHE in found.read:
            names += [f"library {name}" for name in found.names if ".so" in name and name != "ld.so.cache"]
        facts = {name: self._workspace.outside.state(name) for name in names}
        changed = self._changed(facts, found)
        doubt = doubt or found.doubt or self._from_scratch(found)
        own = [*(f"file {name}" for name in self._inputs(found)), *self._places(outside)]
        facts |= {name: self._job.facts[name] for name in own} | self._links_in_tools(found)
        facts |= _fallback(self._job) if doubt else {}
        name = self._stage.name
        if changed:  # What the command found there is not known, so nothing may match this key.
            facts |= dict.fromkeys(changed, f"#{os.urandom(16).hex()}")
            paths = listed(sorted({fact.partition(" ")[2] for fact in changed}), 3)
            return Reads(facts, False, f"{paths} changed while {name} ran, so it will run again.", paths)
        if doubt:
            warning = f"The trace of {name} may lack something: {doubt}. So it is {_FALLBACK}."
            return Reads(facts, self._command.states_tools, warning, doubt)
        return Reads(facts, True)

    def _replay(self) -> Replay:
        links = {
            f"{self._work}/{name}": os.fsdecode(blob.inline or b"")
            for name, blob in self._job.declared.items()
            if blob.kind == "link"
        }
        if self._room.scratch:
            links[f"{self._work}/{self._stage.scratch}"] = str(self._room.scratch)
        return Replay(self._work, self._private, links)

    def _inputs(self, found: Accesses) -> list[str]:
        """One that is in an output counts too, although the command may not have touched it."""
        outputs = [f"{self._work}/{name}" for name in self._command.outputs]
        whole = tuple(f"{path}/" for path in (*found.moved, *outputs, *map(_by_real_parent, outputs)))
        paths = {name: f"{self._work}/{name}" for name in self._job.declared}
        return [name for name, path in paths.items() if path in found.touched or f"{path}/".startswith(whole)]

    def _outside(self, found: Accesses) -> list[str]:
        def matters(path: str) -> bool:
            return self._is_outside(path) and path not in self._on_the_way

        # A link is not the same for everyone either, but what it says may decide anything.
        links = [path for path in self._on_the_way & found.touched if os.path.islink(path)]  # noqa: PTH114

        passed = [
            path
            for path, ends in found.passed.items()
            if matters(path) or (self._is_outside(path) and any(map(matters, ends)))
        ]
        return list({*filter(matters, found.touched), *passed, *filter(self._is_outside, links)})

    def _is_outside(self, path: str) -> bool:
        is_left_out = path in HOST_FILES or path.startswith(JAVA_COUNTERS) or is_kernels(path)
        return not (is_left_out or f"{path}/".startswith(self._covered))

    def _links_in_tools(self, found: Accesses) -> dict[str, str]:
        """A tool's digest has what its links lead to, but not where that lies."""
        return {
            f"link {name}/{path.removeprefix(folder)}": self._workspace.outside.state(f"outside {path}")
            for name, folder in self._tools.items()
            for path in (*found.passed, *found.touched)
            if path.startswith(folder) and os.path.islink(path)  # noqa: PTH114
        }

    def _refuse_undeclared(self, paths: Iterable[str]) -> None:
        """An environment that is installed in the project, such as `.venv`, is as good as outside it."""
        root = self._workspace.root.resolve()
        inside = [Path(path) for path in paths if path.startswith(f"{root}/")]
        if not inside or not self._workspace.project.names():  # A cluster's worker has no project.
            return
        declared = {local.path.resolve() for local in self._job.files}
        names = [
            str(path.relative_to(root))
            for path in sorted(inside)
            if path not in declared and path.is_file() and not _is_installed(path, root)
        ]
        if names:
            raise BuildError(
                f"It read {listed(names, 5)} in the project itself, and neither inputs nor tools lists that."
            )

    def _from_scratch(self, found: Accesses) -> str:
        """A tool that finds its earlier work need not read again what that was made from."""
        is_used = self._has_old_scratch and any(
            path.startswith(f"{self._room.scratch}/") for path in found.present
        )
        return "it used a scratch folder that an earlier run had filled" if is_used else ""

    def _places(self, outside: list[str]) -> list[str]:
        """A tool finds things by where it lies. If it read any near it, one elsewhere will not do."""
        starts = [self._workspace.root.resolve(), Path(os.path.realpath(os.path.expanduser("~")))]  # noqa: PTH111

        def has_neighbours(place: Path) -> bool:
            folder = next(filter(place.is_relative_to, [*starts, Path(*place.parts[:2])]))
            return any(f"{path}/".startswith(f"{folder}/".replace("//", "/")) for path in outside)

        places = self._job.places.items()
        return [
            f"place {name}" for name, path in places if has_neighbours(path) or has_neighbours(path.resolve())
        ]

    def _changed(self, facts: Mapping[str, str], found: Accesses) -> list[str]:
        """The facts that may have been otherwise when the command looked."""
        changed, was_moved = [], dict[str, bool]()
        for name, state in facts.items():
            kind, _, path = name.partition(" ")
            status = _status(path := LOADER_CACHE if kind == "library" else path)
            if status is None or state == ABSENT:
                is_changed = kind == "listing" or (kind == "outside" and path in found.present)
            elif kind == "outside" and stat.S_ISDIR(status.st_mode):
                # Its own times change with what it holds. The fact has only its mode.
                is_new = path in found.absent or path in found.moved
                is_changed = (is_new or status.st_ctime_ns != status.st_mtime_ns) and self._is_recent(status)
            else:
                is_changed = self._is_recent(status)
            if is_changed or self._is_below_a_moved_folder(path, was_moved):
                changed.append(name)
        return changed

    def _is_below_a_moved_folder(self, path: str, known: dict[str, bool]) -> bool:
        """A rename leaves the times of all below a folder. It sets its ctime, and its parent's."""
        if not (folder := path.rpartition("/")[0]):
            return False
        if folder not in known:
            known[folder] = self._may_have_moved(folder) or self._is_below_a_moved_folder(folder, known)
        return known[folder]

    def _may_have_moved(self, folder: str) -> bool:
        if not (status := _status(folder)) or not self._is_recent(status):
            return False
        parent = _status(folder.rpartition("/")[0] or "/")
        return status.st_ctime_ns != status.st_mtime_ns or bool(parent and self._is_recent(parent))

    def _is_recent(self, status: os.stat_result) -> bool:
        rounding = 2 * SECOND if status.st_ctime_ns % SECOND == 0 else 0
        return status.st_ctime_ns + rounding >= self._started


def _fallback(job: Job) -> dict[str, str]:
    return {name: state for name, state in job.facts.items() if not name.startswith("place ")}


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _by_real_parent(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{os.path.realpath(folder)}/{name}"


def _is_installed(path: Path, root: Path) -> bool:
    return any(is_environment(folder) for folder in path.parents if root in folder.parents)
