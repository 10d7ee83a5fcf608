"""Builds a copy with a doit of its own, which can change no real file.

Only what every version of ipubuild offers is used: the command line, `build/` and the store's records.
"""

import atexit
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_environment
from ipubuild.core.git import without_git
from ipubuild.core.key import work_tree
from ipubuild.core.processes import mounts
from ipubuild.core.processes.programs import Programs
from ipubuild.core.processes.supervisor import Setup
from ipubuild.core.store.disk import remove, unique_name
from ipubuild.core.tasks.catalog import THROWAWAY
from ipubuild.core.tasks.checks.rebuild import confined
from ipubuild.core.tasks.checks.rebuild.project_copy import Copy, relink
from ipubuild.core.tasks.context import Context

LOG_LINES = 30
PACKAGE = Path(__file__).resolve().parents[4]
Rows = dict[str, dict[str, Any]]  # Those of last-run.json, by stage.
_DENIAL = re.compile("Permission denied|Read-only file system|EACCES|EROFS")
_CONFINED = (
    "A second build's ordinary tasks may write only in its copy of the project, TMPDIR and the user's cache "
    "folder. Give what a task writes as a target, by a path from the project."
)
_HIDDEN = " Nor may a base's read the work tree, as an editable install or an absolute path makes them do."
_UNCONFINED = (
    "This system has no Landlock, so only a task's declared targets are kept from changing files outside the "
    "second build's copy."
)


class Failed(BuildError):
    def __init__(self, message: str, rows: Rows) -> None:
        super().__init__(message)
        self.rows = rows  # As far as it got.


class Denied(Failed):
    """The build failed, and it was refused a file."""


class SecondBuild:
    """The folders that git ignores are only lent to it at first. It gets copies if it cannot do with that."""

    def __init__(
        self, context: Context, original: Path, fill: Callable[[Copy, bool], Path], is_base: bool
    ) -> None:
        """`fill(copy, may_lend)` writes the files, and returns the project's root among them."""
        self._context, self._original, self._fill, self._is_base = context, original, fill, is_base
        self._scratch = context.cache.store.outside_folder() / unique_name()
        self._targets = list(map(Path, context.project.made))
        self._may_lend = confined.is_possible()
        self.launcher: list[str] = []  # A script that starts doit, if the copy has its own.

    def make(self) -> None:
        self.close()
        self.copy = Copy(self._original, self._scratch, keeps_times=self._is_base)
        self.root = self._fill(self.copy, self._may_lend)
        self.copy.redirect_links()
        self.copy.make_room(self._targets)
        self._mounts = self._mounted() if self._is_base and self._may_mount() else []

    def close(self) -> None:
        remove(self._scratch)

    def doit(
        self,
        words: Sequence[str],
        what: str,
        store: Path,
        variables: Mapping[str, str] = {},
        python: str = sys.executable,
        umask: int | None = None,
    ) -> Rows:
        """`what` names the build in an error."""
        if self._targets and not confined.is_possible():
            self._context.listener.warn(_UNCONFINED)
        try:
            return self._doit(words, what, store, variables, python, umask)
        except Denied:
            if not self._may_lend or all(map(is_environment, self.copy.lent)):
                raise
        self._may_lend = False
        self.make()
        return self._doit(words, what, store, variables, python, umask)

    def _doit(
        self,
        words: Sequence[str],
        what: str,
        store: Path,
        variables: Mapping[str, str],
        python: str,
        umask: int | None,
    ) -> Rows:
        report, log = self.root / "build/last-run.json", self._scratch / "log"
        report.unlink(missing_ok=True)
        log.write_bytes(b"")
        root = self._seen(self.root)
        store = self._scratch / "store" if self._mounts else store
        environment = self._environment() | {"IPUBUILD_CACHE_DIR": str(store), "PWD": str(root), **variables}
        command = [python, *(self.launcher or self._confined(store)), *words]
        with closing(Programs()) as programs, prefixed(f"Cannot start {python}", OSError):
            atexit.register(programs.close)  # Ctrl-C ends a task's thread without running its `finally`.
            ended = programs.run(command, root, environment, log, umask, setup=Setup(mounts=self._mounts))
        code = ended.code if ended else -1
        stages = json.loads(report.read_bytes())["stages"] if report.exists() else []
        rows = {row["name"]: row for row in stages}
        if not code and report.exists():
            return rows
        text = log.read_bytes().decode(errors="replace")
        lines = [line for line in text.splitlines() if not line.startswith(("run   ", "done  "))][-LOG_LINES:]
        ending = "failed" if code else "exited with status 0, and built nothing"
        if _DENIAL.search(text) and confined.is_possible():
            why = _CONFINED + (_HIDDEN if self._is_guarded else "")
            raise Denied("\n".join([f"{what} {ending}.", *lines, why]), rows)
        raise Failed("\n".join([f"{what} {ending}.", *lines]), rows)

    @property
    def _is_guarded(self) -> bool:
        """Says whether it is a base that can reach the work tree, and must be kept from using it."""
        return self._is_base and not self._mounts

    def _may_mount(self) -> bool:
        """At the project's own path, `../x` is the real neighbour, and a launcher finds no Python."""
        is_inside = all(target.is_relative_to(self._original) for target in self._targets)
        is_apart = not self._scratch.is_relative_to(self._original)
        return is_inside and is_apart and not self.launcher and mounts.are_allowed(self._scratch)

    def _mounted(self) -> list[mounts.Mount]:
        """Prepares to show the copy at the project's path, where an editable install leads."""
        copy, original, real = self.copy, self._original, self._scratch / "real"
        found = [
            mounts.Mount(original, real),
            mounts.Mount(self._context.cache.folder, self._scratch / "store"),
        ]
        for folder in self._installed():
            place = copy.at(folder)
            if folder.is_relative_to(original) and place.parent.resolve() == place.parent:
                if place.is_symlink():
                    place.unlink()
                if not place.exists():
                    found.append(mounts.Mount(folder, place, is_writable=False))
        for mount in found:
            mount.place.mkdir(parents=True)
        for link in copy.links():
            if (target := link.readlink()).is_relative_to(copy.folder):
                relink(link, original / target.relative_to(copy.folder))
            elif target.is_relative_to(original):
                relink(link, real / target.relative_to(original))
        for file in copy.alternates:
            file.write_bytes(bytes(_moved(Path(os.fsdecode(file.read_bytes())), original, real)))
        return [*found, mounts.Mount(copy.folder, original)]

    def _installed(self) -> list[Path]:
        """Returns the real folders that it uses where they are."""
        pythons = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        return sorted({*self.copy.lent, *(each for each in pythons if self._original in each.parents)})

    def _seen(self, path: Path) -> Path:
        """Returns the name that the build has for a path in the copy."""
        return _moved(path, self.copy.folder, self._original) if self._mounts else path

    def _real(self, path: Path) -> Path:
        """Returns the name that the build has for a real path."""
        is_covered = self._mounts and not any(map(path.is_relative_to, self._installed()))
        return _moved(path, self._original, self._scratch / "real") if is_covered else path

    def _visible(self) -> list[str]:
        """Returns the parts of the work tree that say nothing of today's sources."""
        cache = self._context.cache
        kept = [*self._installed(), self._original / ".git", PACKAGE, cache.folder, cache.remote_folder]
        return [str(path) for path in kept if path]

    def _environment(self) -> dict[str, str]:
        (temporary := self._scratch / "tmp").mkdir(exist_ok=True)
        found = {name: value for name, value in without_git().items() if not name.startswith("DOIT_")}
        found |= {"PYTHONPATH": self._python_path(), "TMPDIR": str(temporary), THROWAWAY: "1"}
        if remote := self._context.cache.remote_folder:
            found["IPUBUILD_REMOTE"] = str(self._real(remote))
        if self._is_guarded:
            found["PATH"] = os.pathsep.join(map(self._on_path, os.get_exec_path()))
            found[work_tree.VARIABLE] = json.dumps(
                [str(self._original), str(self.copy.folder), self._visible()]
            )
        return found

    def _on_path(self, folder: str) -> str:
        """A shell that may not run a program in the work tree would quietly take the next of its name."""
        real = Path(folder).resolve()
        is_ours = folder[:1] == "/" and not any(map(real.is_relative_to, self._installed()))
        return str(self.copy.at(real)) if is_ours and real.is_relative_to(self._original) else folder

    def _confined(self, store: Path) -> list[str]:
        """Returns Python's arguments."""
        if not confined.is_possible():
            return ["-m", "doit"]
        caches = [
            os.environ.get("XDG_CACHE_HOME") or "~/.cache",
            os.environ.get("HF_HOME") or "~/.cache/huggingface",
        ]
        caches = [each for each in map(os.path.expanduser, caches) if not self._original.is_relative_to(each)]
        remote = self._context.cache.remote_folder
        own = [self.copy.mirror, self._seen(self.copy.folder), self._scratch / "tmp", store, "/dev", "/proc"]
        settings = {
            "writable": [str(path) for path in (*own, *caches, remote and self._real(remote)) if path],
            "hidden": str(self._original) if self._is_guarded else None,
            "visible": self._visible(),
        }
        (file := self._scratch / "confinement").write_text(json.dumps(settings))
        return [str(shutil.copy(confined.__file__, self._scratch)), str(file)]

    def _python_path(self) -> str:
        """Code in the original is imported from its copy. If ipubuild lies elsewhere, it is this very one."""
        original, own = self._original, self._scratch / "code"
        listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        others = [path for path in map(Path.resolve, map(Path, listed)) if not path.is_relative_to(original)]
        inside = [Path(path).resolve() for path in (*sys.path, str(PACKAGE.parent))]
        inside = [path for path in inside if path.is_relative_to(original) and not _is_pythons(path)]
        if not own.exists():
            own.mkdir()
            (own / "ipubuild").symlink_to(self._real(PACKAGE))
        moved = [self._seen(self.copy.at(path)) for path in inside]
        return os.pathsep.join(map(str, dict.fromkeys([*moved, own, *others])))


@contextmanager
def made(build: SecondBuild) -> Iterator[SecondBuild]:
    with closing(build):
        build.make()
        yield build


def generated(context: Context) -> list[Path]:
    found = [
        context.root / "build",
        context.root / "cache/store",
        context.cache.folder,
        context.cache.remote_folder,
    ]
    return list(filter(None, found))


def _moved(path: Path, old: Path, new: Path) -> Path:
    return new / path.relative_to(old) if path.is_relative_to(old) else path


def _is_pythons(path: Path) -> bool:
    """An interpreter or a virtual environment may lie inside the project."""
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return any(path.is_relative_to(Path(home).resolve()) for home in homes)
