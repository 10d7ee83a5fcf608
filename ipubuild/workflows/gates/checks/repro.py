"""`repro:T`: builds a target again from nothing, in other surroundings, and compares every stage."""

import json
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Stage, Target, mentioned
from ipubuild.engine.folders import write_file
from ipubuild.engine.reasons import differences
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob
from ipubuild.store.disk import unique_name
from ipubuild.store.store import Store
from ipubuild.workflows.gates import products
from ipubuild.workflows.gates.rebuild import project_copy, variation
from ipubuild.workflows.gates.report import difference
from ipubuild.workflows.gates.report.outcome import Outcome, conclude, outcome_of

MOST = 8


def run(context: Context) -> None:
    conclude(context, outcome_of("repro", context.target.name, lambda: repro(context, context.target)))


def repro(context: Context, target: Target) -> Outcome:
    engine, python = context.engine, _python(context)
    stages = products.build(engine, target).stages
    if not stages:
        return Outcome("skipped", "no stage makes what it delivers, verdicts aside")
    with engine.store.temporary_folder() as folder, project_copy.beside(engine.root) as root:
        (folder / "home").mkdir()
        changed = variation.changed(folder / "home", engine.jobs)
        described = {"folder": "a copy", **changed.described} | ({"Python": python} if python else {})
        words = "; ".join(f"{name}: {value}" for name, value in described.items())
        context.say(f"repro:{target.name} builds {len(stages)} stages again, with no cache ({words})")
        _copy(engine, root)
        environment = (
            os.environ
            | changed.environment
            | {
                "IPUBUILD_REMOTE": "off",
                "IPUBUILD_CACHE_DIR": str(folder / "store"),
                "PYTHONPATH": project_copy.python_path(engine.root, root),
            }
        )
        # By stage, as `build:T` would also ask for the target's verdicts, and so for the device.
        tasks = [
            node.name for node in mentioned(products.without_verdicts(target.outputs), engine.project.target)
        ]
        variables = [
            f"{name}={value}" for name, value in context.variables.items() if name in target.variables
        ]
        command = [python or sys.executable, "-m", "doit", "-n", str(changed.jobs), *tasks, *variables]
        # Even a clock that could not be moved must read another second.
        newest = max(engine.ensure(stage).record.created for stage in stages)
        time.sleep(min(1, max(0, newest + 1 - time.time())))
        with variation.a_core_short():
            rows = project_copy.doit(command, root, environment, "The second build", changed.umask)
        with Store(folder / "store", engine.policy.pools) as store:
            return _compare(engine, stages, store, rows, {"stages": len(stages), "changed": described})


def _python(context: Context) -> str | None:
    if (name := context.variables.get("python")) is None:
        return None
    if not (found := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
        raise BuildError(f"python={name} names no program. Give a Python that has ipubuild installed.")
    return str(Path(found).absolute())


def _copy(engine: Engine, root: Path) -> None:
    """Its policy names no remote, and evicts nothing."""
    project_copy.copy(engine.root, root, project_copy.generated(engine))
    pools = (
        f'{json.dumps(name)} = {{ size = "unlimited", age = "unlimited" }}' for name in engine.policy.pools
    )
    project_copy.set_policy(root, "\n".join(["[pool]", *pools]))


def _compare(
    engine: Engine, stages: list[Stage], store: Store, rows: dict[str, dict[str, Any]], facts: dict[str, Any]
) -> Outcome:
    if fetched := [name for name, row in rows.items() if row["outcome"] == "remote"]:
        raise BuildError(f"The second build fetched {fetched[0]} from a cache, so it proves nothing.")
    records = {
        stage: store.records.find(rows[stage.name]["key"], stage.pool) if stage.name in rows else None
        for stage in stages
    }
    diverged = [
        stage
        for stage, record in records.items()
        if record is None or record.outputs != engine.ensure(stage).outputs
    ]
    facts |= {"diverged": [stage.name for stage in diverged]}
    if not diverged:
        return Outcome("passed", f"all {len(stages)} stages are byte-identical", facts=facts)
    first, *later = diverged
    facts |= {"first_diverged_stage": first.name}
    if (theirs := records[first]) is None:
        return Outcome("failed", f"the second build has no stage {first.name}", facts=facts)

    def read(blob: Blob) -> Path:
        write_file(blob, path := store.lease.folder / unique_name(), store.blobs)
        return path

    engine.reading(first, lambda job: None)  # If its bytes were evicted, it runs again, and may give others.
    ours = engine.ensure(first)
    details = difference.of_outputs(
        first, ours.outputs, theirs.outputs, partial(products.path_of, engine), read
    )
    if not details:
        details = ["Its stored bytes were evicted, and running it here again gave those of the second build."]
    if inputs := differences(ours.record.manifest, theirs.manifest):
        details.append(f"The two builds keyed it differently: {inputs}.")
    if later:
        more = f" and {len(later) - MOST} more" if len(later) > MOST else ""
        details.append(f"Later stages that differ: {', '.join(stage.name for stage in later[:MOST])}{more}.")
    origin = "ran just now" if ours.outcome == "ran" else f"came from the {ours.outcome} cache"
    details.insert(0, f"From this build's output, which {origin}, to the second build's:")
    return Outcome("failed", f"the first stage that diverged is {first.name}", details, facts)
