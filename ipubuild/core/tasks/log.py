"""`log:T [stage=S]`: what a target's stages printed. It runs none of them."""

from collections.abc import Iterator

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.events import Done, moment
from ipubuild.core.store import origin
from ipubuild.core.store.records import Record
from ipubuild.core.tasks.context import Context


def run(context: Context) -> None:
    target, forecast = context.target, context.engine.forecast("blobs")
    stages = forecast.stages(target.nodes())
    if asked := context.variables.get("stage"):
        names = {asked, f"{target.name}/{asked}"}
        chosen = [each for each in stages if any(f"{each.name}/".startswith(f"{name}/") for name in names)]
        if not chosen and names.isdisjoint(node.name for node in target.nodes()):
            known = [each.name.removeprefix(f"{target.name}/") for each in stages]
            raise BuildError(f"{target.name} has no stage {asked!r}. {suggestion(asked, known)}")
        stages = chosen
    runs = [run for stage in stages for run in _runs(context, stage, forecast.hits.get(stage))]
    for heading, text in runs:
        if text:
            context.say(f"== {heading}\n{text}")
    if not any(text for _, text in runs):
        context.say("Nothing was printed." if runs else "No run is kept. Build it first.")


def _runs(context: Context, stage: Stage, hit: Done | None) -> Iterator[tuple[str, str]]:
    """A heading and a text for the run that gave its result, and for any that has failed since."""
    failure, last = context.engine.history.failure(stage.name), context.engine.history.arrival(stage.name)
    if hit:
        what = {None: "ran", True: "passed", False: "FAILED"}[hit.record.passed]
        yield _run(context, f"{stage.name} {what}", hit.record)
    elif not failure and last and (record := context.cache.store.records.find(last.key, stage.pool)):
        yield _run(context, f"{stage.name} is out of date, and last ran", record)
    if failure:
        yield (
            f"{stage.name} FAILED at {moment(failure.at)}",
            f"{failure.log.rstrip()}\n{failure.error}".lstrip("\n"),
        )


def _run(context: Context, what: str, record: Record) -> tuple[str, str]:
    log = context.cache.log(record)
    text = "Its log has been evicted." if log is None else log.decode(errors="replace").rstrip()
    return f"{what} at {moment(record.created)}{origin.described(record.origin)}", text or record.summary
