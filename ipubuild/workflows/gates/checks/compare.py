"""`compare[:T] base=B`: the delivered bytes, against saved packages or a git revision."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ipubuild.engine.content import blob_of
from ipubuild.engine.declare.inputs import File
from ipubuild.engine.declare.target import Target
from ipubuild.engine.reasons import differences
from ipubuild.errors import BuildError, and_more
from ipubuild.files import write_atomically
from ipubuild.store.blob import Blob, digest_of
from ipubuild.workflows.context import Context
from ipubuild.workflows.gates.products import ONLY_VERDICTS, Products, has_products, verdict_files
from ipubuild.workflows.gates.rebuild.revision import Revision, exported
from ipubuild.workflows.gates.report import difference
from ipubuild.workflows.gates.report.outcome import Outcome, outcome_of, report_file

VERSION = 1
MOST = 4  # Files whose differences are shown.


def run(context: Context) -> None:
    report = report_file(context, "compare", "json")
    if not (base := context.variables.get("base")):
        raise BuildError("Say what to compare with: base=REVISION, base=FILE.ipupkg or base=FOLDER.")
    names = [context.target_name] if context.target_name else context.project.names()
    outcomes: list[Outcome] = []

    def each(name: str, work: Callable[[], Outcome]) -> None:
        outcomes.append(outcome_of("compare", name, work))
        context.say(outcomes[-1].text())

    about = {"base": base}
    if (saved := context.root / os.path.expanduser(base)).exists():  # noqa: PTH111
        if not saved.is_dir() and len(names) > 1:
            raise BuildError(f"{base} is one file. Name its target: compare:T base={base}.")
        for name in names:
            each(name, partial(_of_target, context, name, partial(_with_saved, saved)))
    else:
        with exported(context, base) as revision:
            about["commit"] = revision.commit
            for name in names:
                each(name, partial(_of_target, context, name, partial(_with_revision, context, revision)))
            for name in [] if context.target_name else sorted(set(revision.rules()) - set(names)):
                each(name, lambda: Outcome("failed", "only the base has it"))
    bad = [outcome.target for outcome in outcomes if outcome.is_bad]
    identical = not bad and any(outcome.status == "passed" for outcome in outcomes)
    found = {"identical": identical, "targets": [outcome.as_json() for outcome in outcomes]}
    write_atomically(report, json.dumps({"version": VERSION, **about, **found}, indent=2))
    if not identical:
        fault = f"Not byte-identical to {base}: {', '.join(bad)}" if bad else "There was nothing to compare"
        raise BuildError(f"{fault}. See build/{report.name}.")


def _of_target(context: Context, name: str, compare: Callable[[Products], Outcome]) -> Outcome:
    target = context.project.target(name)
    if not has_products(target):
        return Outcome("skipped", ONLY_VERDICTS)
    return compare(Products(context.engine, target))


def _with_saved(saved: Path, products: Products) -> Outcome:
    """`saved` is one file, a copy of build/, or a folder that has the files themselves among others."""
    target, files = products.target, products.files
    if not saved.is_dir():
        if len(files) != 1:
            raise BuildError(f"{target.name} delivers {len(files)} files, so give a folder as the base.")
        return _of_files(products, dict.fromkeys(files, saved))
    if any(os.path.lexists(saved / target.name / name) for name in files):
        return _of_files(products, _listing(saved / target.name, target))
    if found := {name: saved / name for name in files if os.path.lexists(saved / name)}:
        return _of_files(products, found)
    name = min(files, default="")
    return Outcome("failed", f"{saved} has neither {name} nor {target.name}/{name}")


def _with_revision(context: Context, revision: Revision, products: Products) -> Outcome:
    target = products.target
    declared = context.project.rule_variables(target)
    words = [f"{name}={value}" for name, value in context.variables.items() if name in declared]
    rows = revision.build(target.name, words)
    outcome = _of_files(products, _listing(revision.root / "build" / target.name, target))
    outcome.facts["base_stages_run"] = [name for name, row in rows.items() if row["outcome"] == "ran"]
    if outcome.is_bad and (diverged := products.diverged(rows, revision.store)):
        stage, theirs = next(iter(diverged.items()))
        ours = products.engine.ensure(stage).record
        why = differences(theirs.manifest, ours.manifest) if theirs else "the base lacks it"
        outcome.details.insert(0, f"first changed stage: {stage.name} ({why or 'it is not deterministic'})")
        outcome.facts["first_changed_stage"] = stage.name
    return outcome


def _listing(folder: Path, target: Target) -> dict[str, Path]:
    """What a build delivered there, less what its verdicts wrote."""
    logs = verdict_files(target)
    return {
        str(path.relative_to(folder)): path
        for path in sorted(folder.rglob("*"))
        if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
        if not any(path.is_relative_to(folder / log) for log in logs)
    }


def _of_files(products: Products, base: dict[str, Path]) -> Outcome:
    ours = {name: blob_of(file) for name, file in products.files.items()}

    def digest(name: str) -> str:
        path = base[name]
        if path.is_symlink() and (not path.is_file() or (name in ours and ours[name].kind == "link")):
            return digest_of(os.fsencode(path.readlink()))
        return digest_of(b"") if path.is_dir() else products.engine.load(File(path), Blob).digest

    files = {
        name: {"base": digest(name) if name in base else None, "current": products.digests.get(name)}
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
            lines = difference.of_files(base[name], products.path(products.files[name]))
        details += difference.titled(name, lines)
    details += and_more(changed, MOST, "files")
    return Outcome("failed", "the delivered bytes differ from the base", details, {"files": files})
