"""Turns what a command was seen to look at into the facts of its key."""

import os
from collections.abc import Iterable
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.files import environment_of
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.working_folder import ABSENT, FOLDER, TOP
from ipubuild.core.run.masking import Mask
from ipubuild.core.run.outside_facts import OutsideFacts
from ipubuild.core.run.protocol import Reads, Room
from ipubuild.core.trace.accesses import BYTECODE, PROCESSOR, Accesses

SYSTEM = ("/etc/", "/nix/", "/usr/")


def reads(stage: Stage, job: Job, room: Room, found: Accesses, workspace: Workspace, mask: Mask) -> Reads:
    gathered = OutsideFacts(stage, job, found, workspace)
    given = {name: places[-1] for name, places in job.places.items() if name.startswith(("program", "tools"))}
    tools = {name: f"{os.path.realpath(path)}/" for name, path in given.items()}
    covered = tuple(tools.values())
    paths = gathered.paths(
        lambda path: f"{path}/".startswith(covered), [room.place, *given.values(), *covered]
    )
    _refuse_undeclared(found.read.intersection(paths), job, workspace)
    for path in paths:
        gathered.add(path, [path])
    gathered.add_places(paths)
    gathered.add_links_in_tools(tools)
    gathered.names |= found.facts & {PROCESSOR}
    gathered.names |= {_discreet(fact, job, mask) for fact in of_working_folder(found, job, room)}
    gathered.names |= _of_outputs(job, room)
    # A server may read any input for it. And a tool that finds its earlier work need not read them again.
    gathered.names.update([f"tree {TOP}"] if gathered.servers() or room.has_old_state else [])
    return gathered.reads()


def of_working_folder(found: Accesses, job: Job, room: Room) -> set[str]:
    """Returns facts about the folder as it was at the start. All that came later follows from those."""
    assert job.folder
    folder, work, names = job.folder, room.inside().work, set[str]()
    written = set(_within(found.written, work))
    # A temporary file's random name would only keep equal results apart.
    gone = {path for path in found.temporary if not os.path.lexists(f"{room.work}{path[len(str(work)) :]}")}
    for name in _within(found.examined.union(found.passed) - gone, work):
        top = folder.first_non_folder(name)
        if top in folder.files or top in written or name in written or folder.entry(name) == FOLDER:
            names.add(f"file {top}")
        elif BYTECODE not in name:
            names.add(f"missing {name}")
    names |= {f"names {name}" for name in _within(found.listed, work) if folder.entry(name) == FOLDER}
    names |= {f"tree {name}" for name in _within(found.moved, work) if folder.entry(name) == FOLDER}
    return names - {f"file {TOP}"}


def compared_with_outside(found: Accesses, job: Job, work: Path) -> bool:
    """Says whether a process asked for the times of an unread input and of what may have been made from it.

    That is how make and cargo find their earlier work up to date. Programs and Python's sources are not that.
    """
    assert job.folder
    tools = tuple(f"{os.path.realpath(places[-1])}/" for places in job.places.values())

    def may_be_made(path: str) -> bool:
        is_installed = f"{path}/".startswith((*SYSTEM, *tools)) or path.endswith(".py")
        return not is_installed and Path(path).parent.name not in ("bin", "sbin") and os.access(path, os.W_OK)

    return any(
        not job.folder.files.keys().isdisjoint(_within(paths - found.read, work))
        and any(map(may_be_made, paths & found.statuses.keys()))
        for paths in found.compared.values()
    )


def _discreet(fact: str, job: Job, mask: Mask) -> str:
    """git and pip try an argument as a path, even a URL with a password. A listing says it is absent."""
    assert job.folder
    kind, _, name = fact.partition(" ")
    if (
        not mask.values
        or kind not in ("file", "missing")
        or job.folder.entry(name) != ABSENT
        or mask(name) == name
    ):
        return fact
    return f"names {job.folder.first_non_folder(name).rpartition('/')[0] or TOP}"


def _of_outputs(job: Job, room: Room) -> set[str]:
    """An input that is in an output counts too, although the command may not have touched it."""
    assert job.folder
    paths = [room.work / name for name in job.folder.outputs]
    names = _within(
        [*map(str, paths), *(f"{path.parent.resolve()}/{path.name}" for path in paths)], room.work
    )
    return {f"{'tree' if job.folder.entry(name) == FOLDER else 'file'} {name}" for name in names}


def _within(paths: Iterable[str], work: Path) -> list[str]:
    top = f"{work}/"
    return [path[len(top) :] or TOP for path in paths if f"{path}/".startswith(top)]


def _refuse_undeclared(paths: Iterable[str], job: Job, workspace: Workspace) -> None:
    """An environment that is installed in the project, such as `.venv`, is as good as outside it."""
    root = workspace.root.resolve()
    inside = [Path(path) for path in paths if path.startswith(f"{root}/") and BYTECODE not in path]
    if not inside or not workspace.project.names():  # A cluster's worker has no project.
        return
    declared = {local.path.resolve() for local in job.files}
    names = [
        str(path.relative_to(root))
        for path in sorted(inside)
        if path not in declared and path.is_file() and not environment_of(path, root)
    ]
    if names:
        raise BuildError(
            f"It read {listed(names, 5)} in the project itself, and neither inputs nor tools lists that."
        )
