"""`repro:T`: builds a target again from nothing, in other surroundings, and compares every stage."""

import json
import os
import shutil
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import mentioned
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.git import git_path
from ipubuild.core.key.content import write_file
from ipubuild.core.key.reasons import differences
from ipubuild.core.run.clock import UNSHIFTED
from ipubuild.core.store.blob import Blob
from ipubuild.core.store.disk import unique_name
from ipubuild.core.store.store import Store
from ipubuild.core.tasks.catalog import NO_VERDICTS
from ipubuild.core.tasks.checks import difference, lock_names
from ipubuild.core.tasks.checks.outcome import Outcome, conclude
from ipubuild.core.tasks.checks.products import Products, without_verdicts
from ipubuild.core.tasks.checks.rebuild import project_copy, repository, second_build, variation
from ipubuild.core.tasks.checks.rebuild.project_copy import Copy
from ipubuild.core.tasks.checks.rebuild.second_build import SecondBuild
from ipubuild.core.tasks.context import Context

MOST = 8


def run(context: Context) -> None:
    conclude(context, "repro", repro)


def repro(context: Context, target: Target) -> Outcome:
    python, products = _python(context), Products(context, target)
    if not (count := len(products.results)):
        return Outcome("skipped", "no stage makes what it delivers, verdicts aside")
    copy = SecondBuild(context, context.root, partial(_fill, context), is_base=False)
    with (
        context.cache.store.temporary_folder() as folder,
        second_build.made(copy),
        variation.faketime() as preload,
    ):
        for name in "home", "store":
            (folder / name).mkdir()
        slowest = max(done.record.seconds for done in products.results)
        changed = variation.changed(folder / "home", context.jobs, preload, slowest)
        described = {"folder": "a copy", **changed.described} | ({"Python": python} if python else {})
        how = "; ".join(f"{name}: {value}" for name, value in described.items())
        context.say(f"repro:{target.name} builds {count} stages again, with no cache ({how})")
        # By stage, as `build:T` would also ask for the target's verdicts, and so for the device.
        words = [node.name for node in mentioned(without_verdicts(target.outputs), context.project.outputs)]
        words += [f"{name}={value}" for name, value in lock_names.chosen(context, target).items()]
        words = ["-n", str(changed.jobs), *words, f"{NO_VERDICTS}=1"]
        # Even a clock that could not be moved must read another second.
        newest = max(done.record.created for done in products.results)
        time.sleep(min(1, max(0, newest + 1 - time.time())))
        variables = changed.environment | {"IPUBUILD_REMOTE": "off"}
        with variation.a_core_short():
            rows = copy.doit(
                words,
                "The second build",
                folder / "store",
                variables,
                python or sys.executable,
                changed.umask,
            )
        with Store(folder / "store", context.cache.store.pools) as store:
            outcome = _compare(
                products, store, rows, {"stages": count, "changed": described, "files": products.digests}
            )
    if unshifted := [name for name, row in rows.items() if row.get("note") == UNSHIFTED]:
        outcome.facts["real_clock"] = unshifted
        outcome.details.append(
            f"These hung or failed under faketime, and ran with the real clock: {listed(unshifted, MOST)}."
        )
    return outcome


def _python(context: Context) -> str | None:
    if (name := context.variables.get("python")) is None:
        return None
    if not (found := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
        raise BuildError(f"python={name} names no program. Give a Python that has ipubuild installed.")
    return str(Path(found).absolute())


def _fill(context: Context, copy: Copy, may_lend: bool) -> Path:
    """Its policy names no remote, and evicts nothing."""
    top, root = _work_tree(context.root), copy.folder
    ignored = {*project_copy.ignored(context.root), *filter(project_copy.is_cache, context.root.iterdir())}
    leaving = {*second_build.generated(context), context.root / ".git"}
    if not may_lend:
        leaving |= {path for path in ignored if project_copy.is_cache(path) and not _is_read(context, path)}
    copy.take(context.root, root, leaving, ignored if may_lend else ())
    if top:
        repository.copy_repository(copy, repository.gitdirs_of(top), copy.at(top))
        project_copy.ignore(copy.at(top), [path.relative_to(top) for path in copy.lent if path in ignored])
    unlimited = '{ size = "unlimited", age = "unlimited" }'
    pools = (f"{json.dumps(name)} = {unlimited}" for name in context.cache.store.pools)
    salt = json.dumps(context.cache.policy.salt, ensure_ascii=False)
    work = json.dumps(context.cache.policy.work_setting, ensure_ascii=False)
    project_copy.set_policy(root, "\n".join([f"salt = {salt}", f"work = {work}", "[pool]", *pools]))
    return root


def _is_read(context: Context, folder: Path) -> bool:
    return any(name.startswith(f"{folder}/") for name in list(context.engine.workspace.hasher.stamps))


def _work_tree(folder: Path) -> Path | None:
    with suppress(BuildError):
        if folder.is_relative_to(top := git_path(folder, "--show-toplevel")):
            return top
    return None


def _compare(
    products: Products, store: Store, rows: dict[str, dict[str, Any]], facts: dict[str, Any]
) -> Outcome:
    if fetched := [name for name, row in rows.items() if row["outcome"] == "remote"]:
        raise BuildError(f"The second build fetched {fetched[0]} from a cache, so it proves nothing.")
    diverged = products.diverged(rows, store)
    facts |= {"diverged": [stage.name for stage in diverged]}
    if not diverged:
        return Outcome("passed", f"all {len(products.results)} stages are byte-identical", facts=facts)
    first, *later = diverged
    facts |= {"first_diverged_stage": first.name}
    if (theirs := diverged[first]) is None:
        return Outcome("failed", f"the second build has no stage {first.name}", facts=facts)

    def read(blob: Blob) -> Path:
        write_file(blob, path := store.lease.folder / unique_name(), store.blobs)
        return path

    engine = products.engine
    engine.read(first, lambda _: None)  # If its bytes were evicted, it runs again, and may give others.
    ours = engine.ensure(first)
    sides = ours.outputs, theirs.outputs, products.path, read
    details = products.excerpts(partial(difference.of_outputs, products.compilers, first, *sides), rows)
    if not details:
        details = ["Its stored bytes were evicted, and running it here again gave those of the second build."]
    manifests = [ours.record.manifest, theirs.manifest]
    if first.trace:  # Another clock makes a stage read other files.
        both = ours.record.manifest.keys() & theirs.manifest.keys()
        manifests = [{name: manifest[name] for name in both} for manifest in manifests]
    if inputs := differences(manifests[0], manifests[1]):
        details.append(f"The two builds keyed it differently: {products.mask(inputs)}.")
    if later:
        details.append(f"Later stages that differ: {listed([stage.name for stage in later], MOST)}.")
    origin = "ran just now" if ours.outcome == "ran" else f"came from the {ours.outcome} cache"
    details.insert(0, f"From this build's output, which {origin}, to the second build's:")
    return Outcome("failed", f"the first stage that diverged is {first.name}", details, facts)
