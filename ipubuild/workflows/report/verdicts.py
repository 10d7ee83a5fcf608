"""The verdicts that stand for a target's present inputs. Looking them up runs no stage."""

import os
from typing import NamedTuple

from ipubuild.workflows.context import Context
from ipubuild.workflows.gates.checks import lock
from ipubuild.workflows.gates.products import verdicts_among
from ipubuild.workflows.gates.report.outcome import outcome_of


class Judgement(NamedTuple):
    name: str
    result: str
    summary: str
    when: float | None = None


def find(context: Context) -> list[Judgement]:
    engine, target = context.engine, context.target
    forecast, found = engine.forecast(), []
    for stage in verdicts_among(target.nodes()):
        step = forecast.step(stage)
        if step.fate in ("kept", "would fetch", "would fail"):
            engine.restore(stage)
        if done := engine.results().get(stage):
            result = "passed" if done.record.passed else "failed"
            found.append(Judgement(stage.name, result, done.record.summary, done.record.created))
        else:
            found.append(Judgement(stage.name, "not run", step.reason))
    if os.path.lexists(context.root / f"rules/{target.name}.lock"):
        checked = outcome_of("check", target.name, lambda: lock.check(context, target))
        found.append(Judgement(checked.name, "failed" if checked.is_bad else "passed", checked.summary))
    return found
