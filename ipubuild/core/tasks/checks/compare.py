"""`compare[:T] base=B`: the delivered bytes, against saved packages or a git revision."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ipubuild.core.changes import BySource, of_sources
from ipubuild.core.errors import BuildError, and_more, listed
from ipubuild.core.files import write_atomically
from ipubuild.core.key.content import blob_of
from ipubuild.core.tables import read_toml
from ipubuild.core.tasks.checks import bases, difference, figures, opt_outs
from ipubuild.core.tasks.checks.outcome import Outcome, outcome_of, report_file
from ipubuild.core.tasks.checks.products import ONLY_VERDICTS, Products, has_products
from ipubuild.core.tasks.checks.rebuild.revision import Revision
from ipubuild.core.tasks.context import Context

VERSION = 1
MOST = 4  # Files whose differences are shown.


def run(context: Context) -> None:
    report = report_file(context, "compare", "json")
    base = bases.named(context.variables)
    names = [context.target_name] if context.target_name else context.project.names()
    outcomes: list[Outcome] = []

    def each(name: str, work: Callable[[], Outcome]) -> None:
        outcomes.append(outcome_of("compare", name, work))
        context.say(outcomes[-1].text())

    about = {"base": base}
    with bases.opened(context, base) as opened:
        if isinstance(opened, Path) and not opened.is_dir() and len(names) > 1:
            raise BuildError(f"{base} is one file. Name its target: compare:T base={base}.")
        for name in names:
            each(name, partial(_of_target, context, name, opened))
        if isinstance(opened, Revision):
            about["commit"] = opened.commit
            for name in [] if context.target_name else sorted(set(opened.rules()) - set(names)):
                each(name, partial(_of_lost_target, name, opened))
    bad = [outcome.target for outcome in outcomes if outcome.is_bad]
    identical = not bad and any(outcome.status == "passed" for outcome in outcomes)
    found = {"identical": identical, "targets": [outcome.as_json() for outcome in outcomes]}
    write_atomically(report, json.dumps({"version": VERSION, **about, **found}, indent=2))
    if not identical:
        why = "every target was skipped" if outcomes else "the project has no target"
        nothing = f"There was nothing to compare: {why}"
        fault = f"Not byte-identical to {base}: {', '.join(bad)}" if bad else nothing
        raise BuildError(f"{fault}. See build/{report.name}.")


def _of_target(context: Context, name: str, base: Path | Revision) -> Outcome:
    target = context.project.target(name)
    if (skipped := opt_outs.skipped("compare", name, target.settings)) and not context.target_name:
        return skipped
    if not has_products(target):
        return Outcome("skipped", ONLY_VERDICTS)
    products = Products(context, target)
    try:
        theirs = bases.build_of(context, base, products)
    except bases.NotThere as error:
        return Outcome("failed", str(error))
    outcome = of_files(products, theirs)
    if theirs.rows is not None:
        outcome.facts["base_stages_run"] = [
            name for name, row in theirs.rows.items() if row["outcome"] == "ran"
        ]
        if outcome.is_bad and (changed := bases.changed_stages(products, theirs.rows, context.cache.store)):
            free = opt_outs.free_to_change(products, "compare")
            stage = min(changed, key=free.__contains__)
            outcome.details.insert(0, f"first changed stage: {stage} ({changed[stage]})")
            outcome.facts["first_changed_stage"] = stage
    digests, ours = base_digests(outcome), figures.look_up(context, products)
    before = bases.figures_of(context, base, target, theirs, digests)
    if before or ours.figures:
        outcome.facts.update(figures=ours.figures, base_figures=before)
    outcome.details.extend(of_figures(before, ours))
    doubts = bases.doubts(context, products, base, digests)
    outcome.details.extend(f"warning: {doubt}" for doubt in doubts)
    return outcome


def _of_lost_target(name: str, base: Revision) -> Outcome:
    rule = read_toml(base.root / f"rules/{name}.toml")
    return opt_outs.skipped("compare", name, rule) or Outcome("failed", "only the base has it")


def of_figures(base: BySource, ours: figures.Measured) -> list[str]:
    """Says how they moved. What only one side has may just not have been measured on the other."""
    both = [source for source in ours.figures if source in base]
    lines = of_sources(*({source: side[source] for source in both} for side in (base, ours.figures)))
    if unknown := [source for source in ours.figures if source not in base]:
        lines.append(f"The base has no figures for {listed(unknown, MOST)}.")
    if ours.missing:
        names = listed([stage.name for stage in ours.missing], MOST)
        lines.append(f"No figures are known for {names}. `doit validate` measures them.")
    return lines


def base_digests(outcome: Outcome) -> dict[str, str]:
    return {file: sides["base"] for file, sides in outcome.facts["files"].items() if sides["base"]}


def of_files(products: Products, built: bases.Build) -> Outcome:
    base = built.files
    ours = {name: blob_of(file) for name, file in products.files.items()}

    def digest(name: str) -> str:
        return bases.digest_at(products.engine, base[name], name not in ours or ours[name].kind != "link")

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
            path = products.path(products.files[name])
            lines = products.excerpts(
                partial(difference.of_files, products.compilers, base[name], path), built.rows
            )
        details += difference.titled(name, lines)
    details += and_more(changed, MOST, "files")
    return Outcome("failed", "the delivered bytes differ from the base", details, {"files": files})
