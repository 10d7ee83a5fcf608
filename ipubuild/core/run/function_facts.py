"""Turns what a function was seen to look at into the facts of its key.

What the key already has for Python and its libraries is no fact, and a path in the project or in Python's
environment is named from there. So teammates share a result wherever each of them has those.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.files import environment_of
from ipubuild.core.key.outside import ABSENT, ANCHORS, LOADER_CACHE
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.run.outside_facts import OutsideFacts
from ipubuild.core.run.protocol import Reads, Room
from ipubuild.core.trace.accesses import BYTECODE, Accesses
from ipubuild.core.trace.messages import NO_MODULE


def reads(stage: Stage, job: Job, room: Room, found: Accesses, workspace: Workspace) -> Reads:
    gathered, root = OutsideFacts(stage, job, found, workspace), os.path.realpath(workspace.root)
    files = [
        *(local.path for local in job.files),
        *(each.path for _, part in job.sections for each in part.values()),
    ]
    inputs, sources = _forms(files), _forms(source.path for source in job.sources.values())
    folders = tuple(f"{path}/" for path in _forms([*job.tools, *job.readable]))

    def is_covered(path: str) -> bool:
        if path in inputs or f"{path}/".startswith(folders):
            return True
        if path in sources:  # The key has a source's code, but not its comments.
            return path not in found.read
        is_file = (
            found.statuses[path][0] == "file" and BYTECODE not in path
        )  # No RECORD vouches for bytecode.
        if not _is_unchanged_since(workspace.history.began, path, found):
            return False
        if owners := workspace.code.libraries.covering(path, is_file):
            gathered.names.update(f"library {name}" for name in owners)
        return bool(owners) or _is_pythons(path)

    ends = [str(room.place), root, *inputs, *sources, *folders, *_forms([*sys.path, sys.executable])]
    paths = gathered.paths(is_covered, ends)
    undeclared = found.opened_itself & {
        *paths,
        *(path for path in found.written if not _is_in(path, inputs, folders)),
    }
    _refuse(
        undeclared - sources,
        found,
        [root, *_forms(job.folders)],
        partial(workspace.code.libraries.covering, is_file=False),
    )
    subjects = {path: _subjects(path, root) for path in paths}
    for path in paths:
        gathered.add(path, subjects[path])
    gathered.add_places(path for path in paths if subjects[path][0][0] != "{")
    if LOADER_CACHE in found.read or any(".so" in Path(path).name for path in paths):
        gathered.names.add("variable LD_LIBRARY_PATH")  # Python may need it to start, so it is always passed.
    absent = {f"import {name[len(NO_MODULE) :]}" for name in found.facts if name.startswith(NO_MODULE)}
    gathered.names |= {name for name in found.facts if not name.startswith(NO_MODULE)}
    result = gathered.reads()
    return result._replace(facts=result.facts | dict.fromkeys(absent, ABSENT))


def _is_in(path: str, files: set[str], folders: tuple[str, ...]) -> bool:
    return path in files or f"{path}/".startswith(folders)


def _is_unchanged_since(seconds: float, path: str, found: Accesses) -> bool:
    """A build looks at each library once, so a file that was written later is not the one that it keyed."""
    status = found.statuses[path]
    return status[0] != "file" or int(status[4]) < seconds * 1e9


def _refuse(
    opened: Iterable[str], found: Accesses, watched: list[str], is_in_library: Callable[[str], object]
) -> None:
    """Fails if the function's own process opened a file of the project, or of a `Files` folder."""
    faults = [
        f"It opened {path}, which is not among its inputs."
        for path in sorted(opened)
        if (top := next((top for top in watched if path.startswith(f"{top}/")), None))
        and (path in found.written or found.statuses[path][0] == "file")
        and not (BYTECODE in path or Path(path).parent.suffix in (".egg-info", ".dist-info"))
        and not (environment_of(Path(path), Path(top)) or path.startswith(_sites()) or is_in_library(path))
    ]
    if faults:
        raise BuildError(" ".join(faults))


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
