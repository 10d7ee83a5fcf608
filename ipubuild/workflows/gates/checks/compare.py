"""`compare[:T] base=B`: the delivered bytes, against saved packages or a git revision."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Command, Stage, Target, mentioned
from ipubuild.engine.reasons import differences
from ipubuild.errors import BuildError
from ipubuild.store.blob import digest_of
from ipubuild.workflows.gates import products
from ipubuild.workflows.gates.rebuild.revision import Revision, exported
from ipubuild.workflows.gates.report import difference
from ipubuild.workflows.gates.report.outcome import Outcome, outcome_of, report_file, write

VERSION = 1
MOST = 4  # Files whose differences are shown.
Comparison = Callable[[Engine, Target, products.Build], Outcome]


def run(context: Context) -> None:
    report = report_file(context, "compare", "json")
    if not (base := context.variables.get("base")):
        raise BuildError("Say what to compare with: base=REVISION, base=FILE.ipupkg or base=FOLDER.")
    names = [context.target_name] if context.target_name else context.project.names()
    outcomes: list[Outcome] = []

    def each(name: str, work: Comparison) -> None:
        outcomes.append(outcome_of("compare", name, lambda: _of_target(context, name, work)))
        context.say(outcomes[-1].text())

    about = {"base": base}
    if (saved := context.root / os.path.expanduser(base)).exists():  # noqa: PTH111
        if not saved.is_dir() and len(names) > 1:
            raise BuildError(f"{base} is one file. Name its target: compare:T base={base}.")
        for name in names:
            each(name, partial(_with_saved, saved))
    else:
        with exported(context.engine, base) as revision:
            about["commit"] = revision.commit
            for name in names:
                each(name, partial(_with_revision, revision))
            for name in [] if context.target_name else sorted(set(revision.rules()) - set(names)):
                outcomes.append(
                    outcome_of("compare", name, lambda: Outcome("failed", "only the base has it"))
                )
                context.say(outcomes[-1].text())
    bad = [outcome.target for outcome in outcomes if outcome.is_bad]
    identical = not bad and any(outcome.status == "passed" for outcome in outcomes)
    targets = [outcome.as_json() for outcome in outcomes]
    write(
        report,
        json.dumps({"version": VERSION, **about, "identical": identical, "targets": targets}, indent=2),
    )
    if not identical:
        fault = f"Not byte-identical to {base}: {', '.join(bad)}" if bad else "There was nothing to compare"
        raise BuildError(f"{fault}. See build/{report.name}.")


def _of_target(context: Context, name: str, compare: Comparison) -> Outcome:
    target = context.project.target(name)
    if not products.has_products(target):
        return Outcome("skipped", products.ONLY_VERDICTS)
    return compare(context.engine, target, products.build(context.engine, target))


def _with_saved(saved: Path, engine: Engine, target: Target, build: products.Build) -> Outcome:
    """`saved` is one file, a copy of build/, or a folder that has the files themselves among others."""
    if not saved.is_dir():
        if len(build.files) != 1:
            raise BuildError(
                f"{target.name} delivers {len(build.files)} files, so give a folder as the base."
            )
        return _of_files(engine, build, dict.fromkeys(build.files, saved))
    if any(os.path.lexists(saved / target.name / name) for name in build.files):
        return _of_files(engine, build, _listing(saved / target.name, target))
    if found := {name: saved / name for name in build.files if os.path.lexists(saved / name)}:
        return _of_files(engine, build, found)
    name = min(build.files, default="")
    return Outcome("failed", f"{saved} has neither {name} nor {target.name}/{name}")


def _with_revision(revision: Revision, engine: Engine, target: Target, build: products.Build) -> Outcome:
    rows = revision.build(target.name)
    outcome = _of_files(engine, build, _listing(revision.root / "build" / target.name, target))
    outcome.facts["base_stages_run"] = [name for name, row in rows.items() if row["outcome"] == "ran"]
    for stage in build.stages if outcome.is_bad else ():
        record = (
            engine.store.records.find(rows[stage.name]["key"], stage.pool) if stage.name in rows else None
        )
        ours = engine.ensure(stage).record
        if record is None or record.outputs != ours.outputs:
            why = differences(record.manifest, ours.manifest) if record else "the base lacks it"
            outcome.details.insert(
                0, f"first changed stage: {stage.name} ({why or 'it is not deterministic'})"
            )
            outcome.facts["first_changed_stage"] = stage.name
            break
    return outcome


def _listing(folder: Path, target: Target) -> dict[str, Path]:
    """What a build delivered there, less what its verdicts wrote."""
    verdicts = [
        node for node in mentioned(target.outputs) if isinstance(node, Stage) and node.pool == "verdict"
    ]
    logs = [
        name for stage in verdicts if isinstance(stage.function, Command) for name in stage.function.outputs
    ]
    if isinstance(target.outputs, Mapping):
        logs += target.outputs.keys() - products.without_verdicts(target.outputs).keys()
    return {
        str(path.relative_to(folder)): path
        for path in sorted(folder.rglob("*"))
        if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
        if not any(path.is_relative_to(folder / log) for log in logs)
    }


def _of_files(engine: Engine, build: products.Build, base: dict[str, Path]) -> Outcome:
    ours = {name: products.blob_of(entry) for name, entry in build.files.items()}

    def digest(name: str) -> str:
        path = base[name]
        if path.is_symlink() and (not path.is_file() or (name in ours and ours[name].kind == "link")):
            return digest_of(os.fsencode(path.readlink()))
        return digest_of(b"") if path.is_dir() else engine.keys.hasher.file(path).blob.digest

    files = {
        name: {
            "base": digest(name) if name in base else None,
            "current": ours[name].digest if name in ours else None,
        }
        for name in sorted({*base, *ours})
    }
    changed = [name for name, sides in files.items() if sides["base"] != sides["current"]]
    if not changed:
        return Outcome("passed", "byte-identical", facts={"files": files})
    details = []
    for name in changed[:MOST]:
        if name not in base or name not in ours:
            lines = ["removed" if name in base else "added"]
        elif ours[name].kind in ("link", "folder") or not base[name].is_file():
            lines = ["a link or a folder changed"]
        else:
            lines = difference.of_files(base[name], products.path_of(engine, build.files[name]))
        details += difference.titled(name, lines)
    details += [f"and {len(changed) - MOST} more files"] if len(changed) > MOST else []
    return Outcome("failed", "the delivered bytes differ from the base", details, {"files": files})
