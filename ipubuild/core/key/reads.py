"""The key of a traced command: its first key's manifest, and a fact for each thing that the run looked at.

    file NAME       the digest of a declared input
    outside PATH    a file's digest, a link's target, or that there is a folder or nothing
    listing PATH    the names in a folder
    library NAME    where the dynamic loader's cache says that it is
    link TOOL/NAME  the target of a link inside one of `tools`
    place TOOL      where the program, or one of `tools`, is installed
    untraced        that strace was not to be had
    fallback        that the trace may lack something, so every declared input is among the facts

The names of a result's facts are its read set. Any read set may be tried: the key that it gives here can
only be that of a run which looked at just those things, and found them as they are now.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.store.records import key_of

KINDS = ("file", "outside", "listing", "library", "link", "place", "untraced", "fallback")


def read_set(manifest: Mapping[str, str]) -> list[str]:
    return sorted(name for name in manifest if name.partition(" ")[0] in KINDS)


def with_facts(job: Job, facts: Mapping[str, str]) -> Job:
    manifest = job.manifest | dict(facts)
    return replace(job, manifest=manifest, key=key_of(manifest))


def facts_now(job: Job, names: Iterable[str], workspace: Workspace) -> dict[str, str]:
    own, known = job.facts, workspace.facts

    def state(name: str) -> str:
        tool, _, inner = name.removeprefix("link ").partition("/")
        if name.startswith("link ") and tool in job.places:
            return workspace.outside.state(f"outside {job.places[tool]}/{inner}")
        return known.setdefault(name, workspace.outside.state(name))

    return {
        name: own.get(name) or known.get(name) or state(name) for name in names if name not in job.manifest
    }


def extended(job: Job, names: Iterable[str], workspace: Workspace) -> Job:
    """With this read set, as it stands now."""
    return with_facts(job, facts_now(job, names, workspace))


def holds(manifest: Mapping[str, str], job: Job, workspace: Workspace) -> bool:
    """Whether a result with this manifest is the job's."""
    return job.manifest | facts_now(job, manifest, workspace) == manifest
