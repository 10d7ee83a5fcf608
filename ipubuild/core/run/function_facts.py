"""Turns what a function was seen to look at into the facts of its key.

What the key already has for Python and its libraries is no fact, and a path in the project or in Python's
environment is named from there. So teammates share a result wherever each of them has those.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.files import environment_of
from ipubuild.core.key.outside import ANCHORS, LOADER_CACHE
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.working_folder import ABSENT
from ipubuild.core.run.outside_facts import OutsideFacts
from ipubuild.core.run.protocol import Reads, Room
from ipubuild.core.trace.accesses import BYTECODE, Accesses
from ipubuild.core.trace.messages import NO_MODULE

_LARGEST_SETTINGS = 1 << 16  # Bytes.


def reads(stage: Stage, job: Job, room: Room, found: Accesses, workspace: Workspace) -> Reads:
    gathered, root = OutsideFacts(stage, job, found, workspace), os.path.realpath(workspace.root)
    key = _FirstKey(job, found, workspace)
    paths = gathered.paths(key.covers, [str(room.place), root, *key.ends()])
    key.refuse_undeclared(paths, [root, *_forms(job.folders)])
    subjects = {path: _subjects(path, root) for path in paths}
    for path in paths:
        gathered.add(path, subjects[path])
    gathered.add_places(path for path in paths if subjects[path][0][0] != "{")
    is_in_project = any(path.startswith(f"{root}/") and subjects[path][0][0] != "{" for path in paths)
    if is_in_project and _was_told(root, stage, job, found, paths, workspace):
        gathered.names.add("checkout")
    gathered.names |= {f"library {name}" for name in key.libraries}
    if LOADER_CACHE in found.read or any(".so" in Path(path).name for path in paths):
        gathered.names.add("variable LD_LIBRARY_PATH")  # Python may need it to start, so it is always passed.
    absent = {f"import {name[len(NO_MODULE) :]}" for name in found.facts if name.startswith(NO_MODULE)}
    gathered.names |= {name for name in found.facts if not name.startswith(NO_MODULE)}
    result = gathered.reads()
    return result._replace(facts=result.facts | dict.fromkeys(absent, ABSENT))


class _FirstKey:
    """Says which paths a function's arguments, its code, Python and the libraries stand for."""

    def __init__(self, job: Job, found: Accesses, workspace: Workspace) -> None:
        self.libraries: set[str] = set()  # Those that have covered a path. The key may lack them so far.
        self._found, self._began = found, workspace.history.began * 1e9
        self._covering = job.code.libraries.covering
        sectioned = [file.path for _, files in job.sections for file in files.values()]
        self._files = _forms([*(local.path for local in job.files), *sectioned])
        self._folders = tuple(f"{path}/" for path in _forms([*job.tools, *job.readable]))
        self._sources = _forms(source.path for source in job.sources.values())

    def ends(self) -> list[str]:
        return [*self._files, *self._sources, *self._folders, *_forms([*sys.path, sys.executable])]

    def covers(self, path: str) -> bool:
        if self._is_argument(path):
            return True
        if path in self._sources:  # The key has a source's code, but not its comments.
            return path not in self._found.read
        status = self._found.statuses[path]
        is_file = status[0] == "file" and BYTECODE not in path  # No RECORD lists all bytecode.
        if is_file and int(status[4]) >= self._began:  # A build looks at each library once.
            return False
        self.libraries.update(owners := self._covering(path, is_file))
        return bool(owners) or _is_pythons(path)

    def refuse_undeclared(self, uncovered: Iterable[str], watched: list[str]) -> None:
        """Fails if the function's own process opened a file of the project, or of a `Files` folder."""
        found = self._found
        files = {path for path in uncovered if found.statuses[path][0] == "file"}
        files |= {path for path in found.written if os.path.lexists(path) and not self._is_argument(path)}
        faults = [
            f"It opened {path}, which is not among its inputs."
            for path in sorted(found.opened_itself & files - self._sources)
            if any(path.startswith(f"{top}/") and not self._is_installed(path, top) for top in watched)
        ]
        if faults:
            raise BuildError(" ".join(faults))

    def _is_argument(self, path: str) -> bool:
        return path in self._files or f"{path}/".startswith(self._folders)

    def _is_installed(self, path: str, top: str) -> bool:
        if BYTECODE in path or Path(path).parent.suffix in (".egg-info", ".dist-info"):
            return True
        return path.startswith(_sites()) or bool(
            self._covering(path, False) or environment_of(Path(path), Path(top))
        )


def _was_told(
    root: str, stage: Stage, job: Job, found: Accesses, paths: list[str], workspace: Workspace
) -> bool:
    """Says whether the project's path is written in what it read, as in an editable install.

    From another checkout, it would then read this one's files, and not its own.
    """
    variables = [
        *stage.env,
        *(name.partition(" ")[2] for name in found.facts if name.startswith("variable ")),
    ]
    texts = [*job.manifest.values(), *(workspace.environ.get(name, "") for name in variables)]
    files = [*(local.path for local in job.files), *(source.path for source in job.sources.values())]
    files += map(Path, found.read.intersection(paths))
    small = (file for file in files if file.is_file() and file.stat().st_size < _LARGEST_SETTINGS)
    with suppress(OSError):
        return any(root in text for text in texts) or any(
            os.fsencode(root) in file.read_bytes() for file in small
        )
    return True


def _subjects(path: str, root: str) -> list[str]:
    """A path near the project may have been reached from the project or from `/`, so it has both names."""
    for name, folder in _anchors().items():
        if f"{path}/".startswith(f"{folder}/") and not f"{root}/".startswith(f"{folder}/"):
            return [name + path[len(folder) :]]
    relative = os.path.relpath(path, root)
    if f"{path}/".startswith(f"{root}/"):
        return [f"./{relative}" if relative[0] == "{" else relative]
    return [path, relative] if os.path.commonpath([path, root]) != "/" else [path]


@cache
def _anchors() -> dict[str, str]:
    """A system's prefix, such as /usr, is none: much in it is reached by its absolute path."""
    folders = {name: os.path.realpath(prefix) for name, prefix in ANCHORS.items()}
    if sys.prefix == sys.base_prefix:
        del folders["{environment}"]
    return {name: folder for name, folder in folders.items() if folder not in ("/", "/usr", "/usr/local")}


def _is_pythons(path: str) -> bool:
    folders, files = _interpreter()
    is_in_library = f"{path}/".startswith(folders) and not f"{path}/".startswith(_sites())
    return is_in_library or path in files


@cache
def _interpreter() -> tuple[tuple[str, ...], set[str]]:
    """The folders and the files that the version of Python stands for."""
    folders = _forms([sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED") or os.devnull])
    library = Path(sysconfig.get_config_var("LIBDIR") or "", sysconfig.get_config_var("INSTSONAME") or "")
    files = [Path(sys.prefix, "pyvenv.cfg"), library, *Path(sys.executable).parent.glob("python*")]
    files += Path(sys.base_prefix, "bin").glob("python*")
    return tuple(f"{folder}/" for folder in folders), _forms(files)


def _sites() -> tuple[str, ...]:
    return _real_sites(*sys.path)


@cache
def _real_sites(*entries: str) -> tuple[str, ...]:
    return tuple(f"{path}/" for path in _forms(entries) if path.endswith(("site-packages", "dist-packages")))


def _forms(paths: Iterable[Path | str]) -> set[str]:
    """Returns each path as a trace would name it, whether a link at its end is followed or not."""
    names = [os.path.split(Path(path).absolute()) for path in paths]
    folders = {folder: os.path.realpath(folder) for folder in {folder for folder, _ in names}}
    unfollowed = {os.path.normpath(f"{folders[folder].rstrip('/')}/{name}") for folder, name in names}
    return unfollowed | {os.path.realpath(path) for path in unfollowed if os.path.islink(path)}  # noqa: PTH114
