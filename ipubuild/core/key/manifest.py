"""Lists every ingredient of a stage's result. The digest of that manifest is its key."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ipubuild.core.declare.inputs import Tool
from ipubuild.core.declare.results import Memo
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.key.content import Given, LocalFolder, Resolved, blob_of, files_of
from ipubuild.core.key.labels import shown
from ipubuild.core.key.resolver import Job, Resolver, Results, Workspace, resolve
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.records import key_of

# It stands for the code that runs commands. tests/engine/test_command_version.py fails if they part ways.
COMMAND_VERSION = "3"


def job_of(stage: Stage, workspace: Workspace, results: Results) -> Job:
    resolver = Resolver(workspace, results)
    job, manifest = resolver.job, resolver.job.manifest
    memos = {name: value for name, value in stage.args.items() if isinstance(value, Memo)}
    names = sorted(stage.args.keys() - memos)
    salt = {"salt": shown(workspace.salt)} if workspace.salt else {}
    manifest |= salt
    if stage.is_traced:
        job.inputs = _traced_inputs(stage, resolver)
        manifest |= declare(job, stage) | {"trace": "true"}
    else:
        job.inputs = {name: resolver.resolve(stage.args[name], name) for name in names}
    if isinstance(stage.function, Command):
        manifest["command"] = shown(list(stage.function.run), limit=400)
        manifest["outputs"] = shown(sorted(stage.function.outputs))
        manifest["platform"] = f"{sys.platform} {os.uname().machine}"
        manifest["engine"] = COMMAND_VERSION
        manifest |= {f"setting {name}": shown(text) for name, text in stage.function.environment.items()}
    else:
        resolver.add_function(stage.function)
        manifest["function"] = stage.function + (" (split)" if stage.split else "")
        for name, memo in memos.items():
            keyed = Resolver(workspace, results)
            keyed.add_code(memo.code or stage.function)
            job.memos[name] = keyed.job.manifest | {"memo": memo.name} | salt
    resolver.add_libraries(stage.libraries)
    if stage.any_python:
        resolver.allow_any_python()
    for target in _outside_links(job.stored):
        with prefixed(f"It needs a link to {target}"):
            resolver.resolve(Tool(target) if target.is_file() or target.is_dir() else None, str(target))
    for name in stage.env:  # By digest alone, as it may be a secret.
        manifest[f"environment {name}"] = shown(workspace.environ.get(name), limit=0)
    if stage.is_verdict:
        manifest["verdict"] = "true"
    if stage.scratch:
        manifest["scratch"] = stage.scratch
    job.key = key_of(manifest)
    return job


def declare(job: Job, stage: Stage) -> dict[str, str]:
    """Sets a traced job's `declared` and `facts` from its inputs, and gives their part in its first key."""
    assert isinstance(job.inputs, Mapping) and isinstance(stage.function, Command)
    own = job.inputs["inputs"]
    files = {
        name: blob_of(file)
        for name, file in (own.files if isinstance(own, LocalFolder) else files_of(own)).items()
    }
    for name, file in files_of(job.inputs["needs"]).items():
        if files.setdefault(name, blob_of(file)) != blob_of(file):
            raise BuildError(f"Its inputs and a needed stage's outputs overlap at {name}. Rename one.")
    job.declared = files
    job.facts = {f"file {name}": f"#{blob.digest}" for name, blob in files.items()}
    job.facts["fallback"] = "shared" if stage.function.states_tools else "not shared"
    tools = job.inputs["tools"] if isinstance(job.inputs["tools"], list) else []
    given = {"program": job.inputs["program"]} | {f"tools[{at}]": tool for at, tool in enumerate(tools)}
    job.places = {name: each.value for name, each in given.items() if isinstance(each, Given) and each.value}
    for name, path in job.places.items():
        job.facts[f"place {name}"] = shown(list(map(os.path.realpath, [path.parent, path])), limit=0)
    return {
        f"input {name}": f"#{blob.digest}" if blob.kind == "link" else blob.kind.replace("bytes", "file")
        for name, blob in files.items()
    }


def _traced_inputs(stage: Stage, resolver: Resolver) -> dict[str, Resolved]:
    """The content of its files stays out of the manifest."""
    workspace = resolver.workspace
    needs = resolve(stage.args["needs"], workspace, resolver.results)
    folder = workspace.hasher.folder(stage.args["inputs"], workspace.inputs)
    resolver.job.files, resolver.job.stored = [*folder.files.values(), *needs.files], needs.stored
    tools = {name: resolver.resolve(stage.args[name], name) for name in ("program", "tools")}
    return {"inputs": folder, "needs": needs.inputs, **tools}


def _outside_links(blobs: list[Blob]) -> set[Path]:
    """A stage can read through a link that another made, so what lies there is one of its tools."""
    targets = {Path(os.fsdecode(blob.inline or b"")) for blob in blobs if blob.kind == "link"}
    return {target for target in targets if target.is_absolute()}
