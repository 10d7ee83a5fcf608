"""The checks of a target's present bytes: its verdict stages, its lock, and what a gate has just found."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import listed
from ipubuild.core.files import read_file
from ipubuild.core.tasks.checks import lock, lock_names
from ipubuild.core.tasks.checks.holding import Row
from ipubuild.core.tasks.checks.outcome import Outcome, outcome_of
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.report.survey import Survey


class Check(NamedTuple):
    name: str
    result: str  # "passed", "failed" or "not run".
    text: str
    when: float | None = None
    remarks: Sequence[str] = ()


def find(context: Context, survey: Survey, gated: Sequence[Outcome]) -> list[Check]:
    found = [_of_stage(context, survey, stage) for stage in survey.verdicts]
    if not gated:
        return [*found, *_locked(context, survey), *_reproduced(context, survey)]
    outcomes = [each for each in gated if each.check != "validate" and each.status != "skipped"]
    if not survey.failures and all(check.result != "failed" for check in found):
        outcomes += [each for each in gated if each.check == "validate" and each.is_bad]
    return [*found, *map(_of_outcome, outcomes)]


def of_figures(context: Context, rows: Sequence[Row]) -> list[Check]:
    """Only the gate can pass them, since some may not have been measured. A variant has no lock."""
    if lock_names.variants(context, context.target):
        return []
    faults = [f"{row.name} of {row.source} is {row.status}" for row in rows if row.is_bad]
    return [Check(f"figures:{context.target_name}", "failed", f"{listed(faults, 3)}.")] if faults else []


def _locked(context: Context, survey: Survey) -> list[Check]:
    target = survey.target
    is_locked = os.path.lexists(context.root / lock.file_of(context, target))
    if not is_locked or not survey.products or lock_names.variants(context, target):
        return []
    return [_of_outcome(outcome_of("check", target.name, lambda: lock.check(context, target)))]


def _reproduced(context: Context, survey: Survey) -> list[Check]:
    """What the last gate's `repro` made of these very bytes. Its summary links to this page."""
    found, name = [], survey.target.name
    for file in ("gate.json", f"gate-{name}.json"):
        path = context.root / "build" / file
        with suppress(OSError, ValueError, LookupError, TypeError):  # There may have been no gate.
            for each in json.loads(read_file(path))["checks"]:
                is_own = (each["check"], each["target"]) == ("repro", name)
                if is_own and survey.products and each["files"] == survey.products.digests:
                    text, remark = "\n".join([each["summary"], *each["details"]]), f"From build/{file}."
                    found.append(Check(f"repro:{name}", each["status"], text, path.stat().st_mtime, [remark]))
    return sorted(found, key=lambda check: check.when or 0)[-1:]


def _of_stage(context: Context, survey: Survey, stage: Stage) -> Check:
    if stage in survey.failures:
        return Check(stage.name, "failed", "It gave no verdict. Its output is above.")
    if done := survey.results.get(stage):
        doubts = done.verdict(with_summary=False).splitlines()[1:]
        result = "passed" if done.record.passed else "failed"
        return Check(stage.name, result, done.record.summary, done.record.created, doubts)
    if failure := context.engine.history.failure(stage.name):
        remark = "Its last run gave no verdict, and may have had other inputs."
        return Check(stage.name, "not run", f"{failure.error}\n{failure.log}", failure.at, [remark])
    return Check(stage.name, "not run", "There is no verdict for these inputs.")


def _of_outcome(outcome: Outcome) -> Check:
    result = "failed" if outcome.is_bad else "passed"
    return Check(outcome.name, result, "\n".join([outcome.summary, *outcome.details]))
