"""The verdicts that stand for a target's present inputs. Looking them up runs no stage."""

from dataclasses import dataclass

from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Stage
from ipubuild.engine.explain import Forecast
from ipubuild.workflows.gates.checks import lock
from ipubuild.workflows.gates.report.outcome import outcome_of


@dataclass(frozen=True)
class Judgement:
    name: str
    result: str
    summary: str
    when: float | None = None


def find(context: Context) -> list[Judgement]:
    engine, target = context.engine, context.target
    forecast, found = Forecast(engine), []
    for stage in target.nodes():
        if not isinstance(stage, Stage) or stage.pool != "verdict":
            continue
        step = forecast.step(stage)
        if step.fate in ("kept", "would fetch"):
            engine.ensure(stage)
        elif step.fate == "would fail":
            engine.keep(stage)
        if done := engine.done.get(stage):
            result = "passed" if done.record.passed else "failed"
            found.append(Judgement(stage.name, result, done.record.summary, done.record.created))
        else:
            found.append(Judgement(stage.name, "not run", step.reason))
    if (context.root / f"rules/{target.name}.lock").exists():
        checked = outcome_of("check", target.name, lambda: lock.check(context, target))
        found.append(Judgement(checked.name, "failed" if checked.is_bad else "passed", checked.summary))
    return found
