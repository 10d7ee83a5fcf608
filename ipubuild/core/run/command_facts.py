"""Turns what a command was seen to look at into the facts of its key."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.files import environment_of
from ipubuild.core.key.facts import WHOLE_TOOL
from ipubuild.core.key.manifest import working_folder
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.tools import CARGO_HOME, RUSTUP_HOME, RUSTUP_SETTINGS
from ipubuild.core.key.working_folder import ABSENT, FOLDER, KINDS, TOP, WorkingFolder
from ipubuild.core.masking import Mask
from ipubuild.core.run.outside_facts import OutsideFacts
from ipubuild.core.run.protocol import Reads, Room
from ipubuild.core.trace.accesses import BYTECODE, PROCESSOR, Accesses

SYSTEM = ("/etc/", "/nix/", "/usr/")


def reads(stage: Stage, job: Job, room: Room, found: Accesses, workspace: Workspace, mask: Mask) -> Reads:
    gathered = OutsideFacts(stage, job, found, workspace)
    anchors = {name: f"{path}/" for name, path in job.toolbox.anchors.items()}
    given = {name: places[-1] for name, places in job.places.items() if name.startswith(("program", "tools"))}
    tools = {name: f"{workspace.real(path)}/" for name, path in given.items() if f"{{{name}}}" not in anchors}
    covered = (*tools.values(), *_keyed_otherwise(found, anchors, room))
    paths = gathered.paths(
        lambda path: f"{path}/".startswith(covered),
        [room.place, *given.values(), *covered, *anchors.values()],
    )
    elsewhere = []
    for path in paths:
        if anchor := next((name for name, top in anchors.items() if f"{path}/".startswith(top)), None):
            gathered.add(path, [anchor + path[len(anchors[anchor]) - 1 :]])
        else:
            gathered.add(path, [path])
            elsewhere.append(path)
    _refuse_undeclared(found.read.intersection(elsewhere), job, workspace)
    gathered.add_places(elsewhere)
    gathered.add_links_in_tools(tools)
    gathered.names |= found.facts & {PROCESSOR}
    gathered.names |= {_discreet(fact, job, mask) for fact in of_working_folder(found, job, room)}
    gathered.names |= _of_outputs(job, room)
    # A server may read any input for it. And a tool that finds its earlier work need not read them again.
    servers = gathered.servers()
    gathered.names.update([f"tree {TOP}"] if servers or room.has_old_state else [])
    if servers:
        gathered.names |= {f"{WHOLE_TOOL} {{{name}}}" for name in given.keys() - tools.keys()}
    return gathered.reads()


def _keyed_otherwise(found: Accesses, anchors: dict[str, str], room: Room) -> Iterator[str]:
    """Gives the parts of cargo's and rustup's homes that differ between users, and need no fact."""
    if RUSTUP_HOME in anchors:  # The first key has the part that matters.
        yield f"{anchors[RUSTUP_HOME]}{RUSTUP_SETTINGS}/"
    if CARGO_HOME not in anchors:
        return
    registry, work = f"{anchors[CARGO_HOME]}registry/", f"{room.inside().work}/"
    locks = {path for path in found.read if path.endswith("/Cargo.lock") and path.startswith(work)}
    if locks and found.written.isdisjoint(locks):  # The lock has all that the index would say.
        yield f"{registry}index/"
    for path in found.written:  # What cargo has just unpacked comes from an archive that it read.
        if path.startswith((f"{registry}src", f"{registry}CACHEDIR.TAG")):
            yield f"{path}/"


def of_working_folder(found: Accesses, job: Job, room: Room) -> set[str]:
    """Returns facts about the folder as it was at the start. All that came later follows from those."""
    assert job.folder
    folder, work, names = job.folder, room.inside().work, set[str]()
    written = set(within(found.written, work, folder))
    # A temporary file's random name would only keep equal results apart.
    gone = {path for path in found.temporary if not os.path.lexists(f"{room.work}{path[len(str(work)) :]}")}
    for name in within(found.examined.union(found.passed) - gone, work, folder):
        top = folder.first_non_folder(name)
        if top in folder.files or top in written or name in written or folder.entry(name) == FOLDER:
            names.add(f"file {top}")
        elif BYTECODE not in name:
            names.add(f"missing {name}")
    names |= {f"names {name}" for name in within(found.listed, work, folder) if folder.entry(name) == FOLDER}
    names |= {f"tree {name}" for name in within(found.moved, work, folder) if folder.entry(name) == FOLDER}
    return names - {f"file {TOP}"}


def split_harness(stage: Stage, job: Job, found: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the facts for the key and, for a verdict with a subject, the other files that it used."""
    if not stage.subject:
        return found, {}
    folder, is_all = job.folder or working_folder(job, stage), not stage.trace or f"tree {TOP}" in found
    used = [name for name in folder.files if is_all or f"file {name}" in found]
    return (
        {name: state for name, state in found.items() if name.partition(" ")[0] not in KINDS},
        {name: folder.entry(name) for name in used if f"subject {name}" not in job.manifest},
    )


def compared_with_outside(found: Accesses, job: Job, work: Path) -> bool:
    """Says whether a process asked for the times of an unread input and of what may have been made from it.

    That is how make and cargo find their earlier work up to date. Programs and Python's sources are not that.
    """
    assert job.folder
    tools = tuple(f"{os.path.realpath(places[-1])}/" for places in job.places.values())
    tools += tuple(f"{path}/" for path in job.toolbox.anchors.values())

    def may_be_made(path: str) -> bool:
        is_installed = f"{path}/".startswith((*SYSTEM, *tools)) or path.endswith(".py")
        return not is_installed and Path(path).parent.name not in ("bin", "sbin") and os.access(path, os.W_OK)

    return any(
        not job.folder.files.keys().isdisjoint(within(paths - found.read, work, job.folder))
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
    names = within(
        [*map(str, paths), *(f"{path.parent.resolve()}/{path.name}" for path in paths)], room.work, job.folder
    )
    return {f"{'tree' if job.folder.entry(name) == FOLDER else 'file'} {name}" for name in names}


def within(paths: Iterable[str], work: Path, folder: WorkingFolder) -> list[str]:
    """Returns the names of those in the working folder, less the state in its scratch folder."""
    top = f"{work}/"
    names = (path[len(top) :] or TOP for path in paths if f"{path}/".startswith(top))
    return [name for name in names if not folder.is_state(name)]


def _refuse_undeclared(paths: Iterable[str], job: Job, workspace: Workspace) -> None:
    """An environment that is installed in the project, such as `.venv`, is as good as outside it."""
    root = workspace.real(workspace.root)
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
