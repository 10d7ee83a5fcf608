"""The key of a traced stage: its first key's manifest, and a fact for each thing that the run looked at.

docs/tracing.md lists the kinds. The names of a result's facts are its read set. Any read set may be tried:
the key that it gives here can only be that of a run which looked at just those things, and found them as
they are now.
"""

import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ipubuild.core.key.closure import Code
from ipubuild.core.key.resolver import Job, Workspace, is_for_any_python
from ipubuild.core.key.working_folder import KINDS as OF_WORKING_FOLDER
from ipubuild.core.store.records import OLD_STATE, key_of

FROM_AN_EARLIER_RUN = {OLD_STATE: "from an earlier run"}  # This fact always holds.
OF_PYTHON = ("distribution", "import", "library")
KINDS = (
    "outside",
    "project",
    "listing",
    "loader",
    "link",
    "place",
    "home",
    "checkout",
    "processor",
    "variable",
    OLD_STATE,
)


def read_set(manifest: Mapping[str, str], job: Job) -> list[str]:
    """Returns the names of those of a result's facts that this job could have too."""
    kinds = {*KINDS, *(OF_WORKING_FOLDER if job.folder else OF_PYTHON)}
    return sorted(name for name in manifest.keys() - job.manifest.keys() if name.partition(" ")[0] in kinds)


def with_facts(job: Job, facts: Mapping[str, str]) -> Job:
    manifest = job.manifest | dict(facts)
    return replace(job, manifest=manifest, key=key_of(manifest))


def now(job: Job, names: Iterable[str], workspace: Workspace) -> dict[str, str]:
    """Returns how these facts stand, leaving out any that the job's manifest has."""
    known, own, manifest = workspace.facts, job.facts, job.manifest
    return {
        name: known.get(name) or own.get(name) or _state(name, job, workspace)
        for name in names
        if name not in manifest
    }


def extended(job: Job, names: Iterable[str], workspace: Workspace) -> Job:
    """With this read set, as it stands now."""
    return with_facts(job, now(job, names, workspace))


def holds(manifest: Mapping[str, str], job: Job, workspace: Workspace) -> bool:
    """Whether a result with this manifest is the job's."""
    return job.manifest | now(job, manifest, workspace) == manifest


def overlooked(facts: Iterable[str], root: Path, but: Container[str] = ()) -> list[str]:
    """Returns what a command looked for in vain in its folder, although the project has it."""
    sought = [fact[len("missing ") :] for fact in facts if fact.startswith("missing ")]
    return sorted(
        name
        for name in sought
        if name not in but
        and name.partition("/")[0] not in (".git", "build")
        and os.access(f"{root}/{name}", os.F_OK)
    )


def _state(fact: str, job: Job, workspace: Workspace) -> str:
    kind, _, name = fact.partition(" ")
    if job.folder and kind in OF_WORKING_FOLDER:
        return job.facts.setdefault(fact, job.folder.state(kind, name))
    if kind == OLD_STATE:
        return FROM_AN_EARLIER_RUN[kind]
    if kind in OF_PYTHON:
        return _of_python(kind, name, job.code, is_for_any_python(job.manifest))
    if kind == "place":
        # A command's facts name the project's files by their absolute paths, and a function's do not.
        return workspace.where(tuple(job.places.get(name, ())), from_root=not job.folder)
    tool, _, inner = name.partition("/")
    if kind == "link" and tool in job.places:
        return workspace.outside.state(f"outside {job.places[tool][-1]}/{inner}")
    return workspace.facts.setdefault(fact, workspace.outside.state(fact))


def _of_python(kind: str, name: str, code: Code, any_python: bool) -> str:
    libraries = code.libraries
    if kind == "library":
        return libraries.identity(name, any_python) + libraries.edits(name)
    return libraries.answer(name, any_python) if kind == "distribution" else code.found(name, any_python)
