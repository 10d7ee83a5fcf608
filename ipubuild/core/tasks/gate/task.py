"""`gate`: check, repro, validate and figures for every target.

It calls the checks itself. As doit tasks they could be ignored, or cut short by another's failure.
"""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ipubuild.core.declare.stage import Stage, verdicts_among
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.files import write_atomically
from ipubuild.core.tasks.checks import bases, holding, lock, lock_names, opt_outs, repro
from ipubuild.core.tasks.checks.outcome import Outcome, outcome_of, report_file
from ipubuild.core.tasks.checks.rebuild.revision import NoRevision, Revision
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.gate import formats, since
from ipubuild.core.tasks.gate.since import Changes
from ipubuild.core.tasks.report import page


def validate(context: Context, target: Target) -> Outcome:
    context.engine.settle(target.judged)
    visits = context.engine.graph(target.judged, across_targets=False)
    verdicts = list(map(context.engine.ensure, verdicts_among(visit.node for visit in visits)))
    if not verdicts:
        return Outcome("skipped", "it has no verdict stage")
    details = [line for done in verdicts for line in done.verdict().splitlines()]
    facts = {"verdicts": [done.row() for done in verdicts]}
    doubts = "".join(f"; {done.stage.name} is flaky" for done in verdicts if done.record.contradicted)
    doubts += "; the remote could not be asked" if any(done.unconfirmed for done in verdicts) else ""
    if failed := [done.stage.name for done in verdicts if not done.record.passed]:
        return Outcome("failed", f"{', '.join(failed)} failed{doubts}", details, facts)
    how = "an earlier verdict stands" if all(done.outcome != "ran" for done in verdicts) else "judged now"
    return Outcome("passed", how + doubts, details, facts)


CHECKS = {"check": lock.check, "repro": repro.repro, "validate": validate, "figures": holding.check}


def run(context: Context) -> None:
    files = {suffix: report_file(context, "gate", suffix) for suffix in ("json", "xml", "md")}
    unasked = context.engine.consult_team()
    names = [context.target_name] if context.target_name else context.project.names()
    report, faults = formats.Report(), []
    with ExitStack() as stack:
        base = None
        try:
            if "base" in context.variables:
                base = stack.enter_context(bases.opened(context, name := bases.named(context.variables)))
                report.base = f"{name} ({base.commit[:10]})" if isinstance(base, Revision) else name
        except BuildError as error:  # A base that has no project yet is no fault of this commit.
            is_misspelt = isinstance(error, NoRevision) or not context.variables["base"]
            summary, *details = str(error).splitlines()
            faults.append(Outcome("error" if is_misspelt else "skipped", summary, details, check="base"))
        ahead = threading.Thread(target=_judge_ahead, args=(context, names), daemon=True)
        ahead.start()
        for name in names:
            _add_target(replace(context, target_name=name), name, base, report)
        ahead.join()
    faults += [] if context.target_name else _orphans(context)
    if all(outcome.status == "skipped" for outcome in report.outcomes):
        why = "every one was skipped" if names else "the project has no target"
        faults.append(Outcome("error", f"no check ran: {why}", check="gate"))
    if unasked:
        why = f"the remote could not be asked for revocations or newer verdicts: {unasked}"
        faults.append(Outcome("skipped", why, check="remote"))
    for fault in faults:
        context.say(fault.text())
    report.outcomes += faults
    write_atomically(files["json"], formats.as_json(report))
    write_atomically(files["xml"], formats.as_junit(report))
    write_atomically(files["md"], formats.as_markdown(report))
    ending = f"{report.headline()}. See build/{files['md'].name}."
    if bad := [outcome.name for outcome in report.outcomes if outcome.is_bad]:
        raise BuildError(f"{ending} At fault: {', '.join(bad)}.")
    context.say(ending)


def _judge_ahead(context: Context, names: list[str]) -> None:
    """Fills the core that `repro` leaves idle. The checks will meet any failure again, and report it.

    A user's own stages wait for their turn, as they may time something or need all the memory.
    """
    for name in names if context.jobs > 1 else ():
        with suppress(BuildError, OSError):
            target = context.project.target(name)
            stages = [node for node, *_ in context.engine.graph(target.judged) if isinstance(node, Stage)]
            if all(each.is_built_in for each in stages) and not opt_outs.skipped(
                "validate", name, target.settings
            ):
                context.engine.settle(target.judged)


def _add_target(context: Context, name: str, base: Path | Revision | None, report: formats.Report) -> None:
    outcomes, target = [], None
    with suppress(BuildError):  # Each check says what is wrong with the rule.
        target = context.project.target(name)
    for check in CHECKS:
        if check != "figures" or (target and target.settings.get("figures")):
            outcomes.append(outcome_of(check, name, partial(_unless_opted_out, context, name, check)))
            context.say(outcomes[-1].text())
    report.outcomes += outcomes
    try:
        if target and base:
            report.changes[name] = since.changes(context, base, target, any(each.is_bad for each in outcomes))
            if lines := report.account(name):
                context.say("\n  ".join(lines))
        if target:
            report.figures[name] = holding.rows(
                context, target, report.changes.get(name, Changes()).base_figures
            )
        report.pages[name] = page.for_gate(context, outcomes, report.figures.get(name, []))
    except (BuildError, OSError) as error:
        context.listener.warn(f"{name} has no report page: {error}")


def _unless_opted_out(context: Context, name: str, check: str) -> Outcome:
    target = context.project.target(name)
    return opt_outs.skipped(check, name, target.settings) or CHECKS[check](context, target)


def _orphans(context: Context) -> list[Outcome]:
    """A rule that was renamed to something that is no rule would otherwise just leave the gate."""
    locks = sorted(path.stem for path in context.root.glob("rules/[!.]*.lock"))
    orphans = [name for name in locks if lock_names.target_of(name) not in context.project.names()]
    fault = "rules/{}.lock has no target. Restore the rule, or remove the lock."
    return [Outcome("error", fault.format(name), check="check", target=name) for name in orphans]
