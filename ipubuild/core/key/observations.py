"""Ingredients that only a run can reveal: the paths that a function lists or probes, and what it looks up.

Such a result is kept under a key that has them too. Its first key leads to a small record, the lead, that
names them. So a lookup can see how they stand now, and work out the second key.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import replace

from ipubuild.core.key import paths
from ipubuild.core.key.labels import shown
from ipubuild.core.key.resolver import Job, Workspace, is_for_any_python
from ipubuild.core.store.blob import Blob, Key, inline_blob
from ipubuild.core.store.records import Record, canonical, key_of

PLACES = "places of its inputs"
KINDS = (*paths.STATES, "library", "distribution", "import", "module")


def extended(job: Job, seen: Mapping[str, str | None], workspace: Workspace) -> Job:
    """Adds what a run saw. An ingredient that is None is taken as it stands now."""
    new = {
        name: _now(name, workspace, is_for_any_python(job.manifest)) if state is None else state
        for name, state in seen.items()
        if name not in job.manifest and name != PLACES
    }
    if not new:
        return job
    if any(name.partition(" ")[0] in paths.STATES for name in new):
        # A stage may look beside an input, and the first key does not say where that is.
        places = [*job.folders, *(local.path for local in job.files)]
        new[PLACES] = shown(list(map(workspace.hasher.shown, places)), limit=0)
    return replace(job, manifest=job.manifest | new, key=key_of(job.manifest | new))


def lead_key(job: Job) -> Key:
    return key_of(_lead_manifest(job))


def lead_to(result: Record, job: Job) -> Record:
    names = inline_blob(canonical(sorted(result.manifest.keys() - job.manifest.keys())), "value")
    name = f"lead/{result.name}"
    lead = Record(lead_key(job), _lead_manifest(job), names, name, time.time(), 0, 0, shared=result.shared)
    return replace(lead, checkout=result.checkout)


def followed(lead: Record, job: Job, workspace: Workspace) -> Job:
    """A lead can only add to the key, so a wrong one costs a miss and no more."""
    try:
        names = json.loads(lead.outputs.inline or b"[]") if isinstance(lead.outputs, Blob) else []
        return extended(job, dict.fromkeys(map(str, names)), workspace)
    except (ValueError, TypeError):
        return job


def _lead_manifest(job: Job) -> dict[str, str]:
    return {"lead from": f"#{job.key}"}


def _now(ingredient: str, workspace: Workspace, any_python: bool) -> str:
    kind, _, name = ingredient.partition(" ")
    if kind in paths.STATES:
        return paths.STATES[kind](workspace.root / name)
    if kind == "library":
        return workspace.code.libraries.identity(name, any_python)
    if kind == "distribution":
        return workspace.code.libraries.answer(name, any_python)
    if kind == "import":
        return workspace.code.found(name, any_python)
    module = workspace.root / name
    return f"#{workspace.hasher.file(module).blob.digest}" if module.is_file() else "absent"
