"""The key of a traced stage: its first key's manifest, and a fact for each thing that the run looked at.

docs/tracing.md lists the kinds. The names of a result's facts are its read set. Any read set may be tried:
the key that it gives here can only be that of a run which looked at just those things, and found them as
they are now.
"""

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.globs import taking_in
from ipubuild.core.key.closure import Code
from ipubuild.core.key.manifest import bare_job
from ipubuild.core.key.resolver import Job, Workspace, is_for_any_python
from ipubuild.core.key.tools import CARGO_HOME, RUSTUP_HOME
from ipubuild.core.key.working_folder import ABSENT
from ipubuild.core.key.working_folder import KINDS as OF_WORKING_FOLDER
from ipubuild.core.store.records import OLD_STATE, key_of

FROM_AN_EARLIER_RUN = {OLD_STATE: "from an earlier run"}  # This fact always holds.
SHARER = "sharer"  # Another stage, on whose work in a shared scratch folder a result was made.
WHOLE_TOOL = "toolchain"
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
    SHARER,
    WHOLE_TOOL,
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


def is_foreign(fact: str, job: Job) -> bool:
    """Says whether it is about a tool that only some other stage has."""
    start = fact.partition(" ")[2].partition("/")[0]
    return start.startswith(("{tools.", CARGO_HOME, RUSTUP_HOME)) and start not in job.toolbox.anchors


def overlooked(facts: Iterable[str], stage: Stage, root: Path, but: Container[str] = ()) -> list[str]:
    """Returns what a command looked for in vain, although the project has it and it is not excluded."""
    sought = [fact[len("missing ") :] for fact in facts if fact.startswith("missing ")]
    return sorted(
        name
        for name in sought
        if name not in but
        and name.partition("/")[0] not in (".git", "build")
        and not name.rpartition("/")[2].startswith("README")  # Cargo looks for one, and does not read it.
        and observed.exists(f"{root}/{name}")
        and not taking_in(stage.args["inputs"].exclude)(name)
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
    if kind == SHARER:
        return workspace.facts.setdefault(fact, _of_sharer(name, workspace))
    tool, slash, inner = name.partition("/")
    if anchor := job.toolbox.anchors.get(tool):
        if kind == WHOLE_TOOL:
            return f"#{workspace.tool(anchor)[0]}"
        return workspace.in_tool(kind, f"{anchor}{slash}{inner}")
    if is_foreign(fact, job):
        return ABSENT
    if kind == "link" and tool in job.places:
        return workspace.outside.state(f"outside {job.places[tool][-1]}/{inner}")
    return workspace.facts.setdefault(fact, workspace.outside.state(fact))


def _of_sharer(name: str, workspace: Workspace) -> str:
    """Stands for its command, variables and tools."""
    with suppress(BuildError):
        if (stage := workspace.project.stage_named(name)) and isinstance(stage.function, Command):
            return f"#{bare_job(stage, workspace).key}"
    return ABSENT


def _of_python(kind: str, name: str, code: Code, any_python: bool) -> str:
    libraries = code.libraries
    if kind == "library":
        return libraries.identity(name, any_python) + libraries.edits(name)
    return libraries.answer(name, any_python) if kind == "distribution" else code.found(name, any_python)
