"""Lists every ingredient of a stage's result. The digest of that manifest is its key."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare.inputs import Files, Tool
from ipubuild.core.declare.results import Memo
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import environment_of, is_inside
from ipubuild.core.globs import taking_in, unquoted
from ipubuild.core.key import tools
from ipubuild.core.key.content import LocalFolder, Resolved, blob_of, files_of
from ipubuild.core.key.labels import shown
from ipubuild.core.key.outside import processor
from ipubuild.core.key.resolver import Job, Resolver, Results, Workspace, resolve
from ipubuild.core.key.working_folder import TOP, WorkingFolder
from ipubuild.core.store.blob import Blob, inline_blob
from ipubuild.core.store.records import key_of
from ipubuild.core.trace.accesses import PROCESSOR

# It stands for the code that runs and traces stages. tests/engine/test_command_version.py holds it to that.
COMMAND_VERSION = "4"
_LINK = inline_blob(b"", "link")  # In a working folder, one that the first key stands for.


def job_of(stage: Stage, workspace: Workspace, results: Results) -> Job:
    resolver = Resolver(workspace, results, stage.name)
    job, manifest = resolver.job, resolver.job.manifest
    memos = {name: value for name, value in stage.args.items() if isinstance(value, Memo)}
    names = sorted(stage.args.keys() - memos)
    salt = {"salt": shown(workspace.salt)} if workspace.salt else {}
    manifest |= salt
    if isinstance(stage.function, Command):
        job.inputs = _command_inputs(stage, resolver)
        manifest["command"] = shown(list(stage.function.run), limit=400)
        manifest["outputs"] = shown(sorted(stage.function.outputs))
        manifest["platform"] = f"{sys.platform} {os.uname().machine}"
        manifest["engine"] = COMMAND_VERSION
        manifest |= {f"setting {name}": shown(text) for name, text in stage.function.environment.items()}
    else:
        job.inputs = {name: resolver.resolve(stage.args[name], name) for name in names}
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
            resolver.resolve(
                Tool(target) if observed.is_file(target) or observed.is_dir(target) else None, str(target)
            )
    if stage.trace:
        _trace(job, stage, workspace)
    if workspace.work_setting and (stage.trace or isinstance(stage.function, Command)):
        manifest["work"] = shown(workspace.work_setting)
    if stage.cpu:
        manifest[PROCESSOR] = processor()
    for name in stage.env:  # By digest alone, as it may be a secret.
        observed.variable(name)
        manifest[f"environment {name}"] = shown(workspace.environ.get(name), limit=0)
    for name in stage.figures:
        pattern = stage.figures[name] if isinstance(stage.figures, Mapping) else None
        manifest[f"figure {name}"] = shown(pattern, limit=0)
    if stage.is_verdict:
        manifest["verdict"] = "true"
    if scratch := stage.scratch_folder:
        manifest["scratch"] = scratch.folder + (" (kept)" if scratch.keep else "")
        manifest |= {"scratch name": shown(scratch.name)} if scratch.name else {}
    if stage.subject:
        manifest |= _subject(stage, job)
    job.key = key_of(manifest)
    return job


def without_files(stage: Stage) -> Stage:
    """Returns a command that has the same program, variables and tools, and needs nothing."""
    return replace(stage, args={**stage.args, "inputs": Files(".", []), "needs": {}}, after=())


def bare_job(stage: Stage, workspace: Workspace) -> Job:
    """Returns the job of a command `without_files`, which therefore has no subject."""
    assert isinstance(stage.function, Command)
    bare = replace(without_files(stage), function=replace(stage.function, subject=()))
    return job_of(bare, workspace, lambda _: {})


def working_folder(job: Job, stage: Stage) -> WorkingFolder:
    assert isinstance(job.inputs, Mapping) and isinstance(stage.function, Command)
    own = job.inputs["inputs"]
    files = {
        name: blob_of(file)
        for name, file in (own.files if isinstance(own, LocalFolder) else files_of(own)).items()
    }
    for name, file in files_of(job.inputs["needs"]).items():
        if files.setdefault(name, blob_of(file)) != blob_of(file):
            raise BuildError(f"Its inputs and a needed stage's outputs overlap at {name}. Rename one.")
    links = dict.fromkeys(job.environments, _LINK)
    return WorkingFolder(files | links, stage.function.outputs, stage.scratch_folder)


def _subject(stage: Stage, job: Job) -> dict[str, str]:
    """Returns ingredients for the files that a verdict judges, its program, and where their links lead.

    A script of the project's that is a word of `run` is its program too. The names of its inputs count, as
    they may be all that tells one test from another.
    """
    command, inputs, folder = stage.function, stage.args["inputs"], job.folder or working_folder(job, stage)
    assert isinstance(command, Command) and isinstance(job.inputs, Mapping)
    own, scripts = files_of(job.inputs["inputs"]), command.scripts()
    words = [os.path.normpath(word) for word in command.run]
    pending = words[:1] if "/" in command.run[0] else []
    pending += [
        word for word in words if word in own and (word in scripts or blob_of(own[word]).kind == "executable")
    ]
    for pattern in command.subject:
        if not (names := list(filter(taking_in([pattern]), folder.files))):
            raise BuildError(f"Its subject {unquoted(pattern)} matches none of its inputs or needs' outputs.")
        pending += names
    found = {"inputs": shown([inputs.patterns, inputs.optional, inputs.exclude])}
    while pending:
        name = folder.first_non_folder(pending.pop())
        if name not in folder.files:
            pending += [each for each in folder.files if each.startswith(f"{name}/") or name == TOP]
        elif (label := f"subject {name}") not in found:
            found[label], blob = folder.entry(name), folder.files[name]
            if blob.kind == "link":
                pending.append(os.path.normpath(Path(name).parent / os.fsdecode(blob.inline or b"")))
    return found


def _trace(job: Job, stage: Stage, workspace: Workspace) -> None:
    """Adds what a traced stage's first key has, and what its facts are worked out from."""
    job.manifest |= {"trace": "true", "engine": COMMAND_VERSION}
    job.manifest |= {"network": "true"} if stage.has_network else {}
    if not isinstance(stage.function, Command):
        code = [
            source.path for name, source in sorted(job.sources.items()) if not name.startswith("ipubuild")
        ]
        job.places = {"inputs": [*job.folders, *(local.path for local in job.files), *job.tools, *code]}
        for name in [name for name in job.manifest if name.startswith("library ")]:
            job.manifest[name] += job.code.libraries.edits(name.removeprefix("library "))
        return
    paths = job.toolbox.paths | ({"program": job.toolbox.program} if job.toolbox.program else {})
    paths |= {name: workspace.root / name for name in job.environments}
    job.places = {name: [path.parent, path] for name, path in paths.items()}
    job.folder = working_folder(job, stage)


def _command_inputs(stage: Stage, resolver: Resolver) -> dict[str, Resolved]:
    """A traced command's files stay out of the manifest, since it may never look at them."""
    workspace, job, files = resolver.workspace, resolver.job, stage.args["inputs"]
    assert isinstance(stage.function, Command)
    script = [] if stage.args["program"] else [stage.function.run[0]]
    for name in (*script, *(str(tool.name) for tool in tools.declared(stage).values())):
        if is_inside(name) and (found := environment_of(workspace.root / name, workspace.root)):
            job.environments.append(str(found.relative_to(workspace.root)))
    if job.environments:
        job.environments = sorted(set(job.environments))
        job.manifest["linked"] = shown(job.environments)
        inside = tuple(f"{name}/" for name in job.environments)
        patterns, optional = (
            [each for each in part if not f"{os.path.normpath(unquoted(each))}/".startswith(inside)]
            for part in (files.patterns, files.optional)
        )
        if script and os.path.normpath(script[0]).startswith(inside):  # It is not copied, so it is a tool.
            resolver.resolve(Tool(workspace.root / script[0]), "run")
        files = replace(files, patterns=patterns, optional=optional)
    tools.add(stage, resolver)
    if not stage.trace and not stage.subject:
        needed = resolver.resolve(stage.args["needs"], "needs")
        return {"inputs": resolver.resolve(files, "inputs"), "needs": needed}
    needs = resolve(stage.args["needs"], workspace, resolver.results)
    folder = workspace.hasher.folder(files, stage.name, workspace.inputs)
    job.files, job.stored = [*folder.files.values(), *needs.files], needs.stored
    return {"inputs": folder, "needs": needs.inputs}


def _outside_links(blobs: list[Blob]) -> set[Path]:
    """A stage can read through a link that another made, so what lies there is one of its tools."""
    targets = {Path(os.fsdecode(blob.inline or b"")) for blob in blobs if blob.kind == "link"}
    return {target for target in targets if target.is_absolute()}
