"""When each stage ran in the last build that did any work for a target, and which held that build up."""

from dataclasses import dataclass

from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.engine.build import Engine
from ipubuild.core.events import Arrival
from ipubuild.core.run import logs
from ipubuild.core.store.blob import Key
from ipubuild.core.tasks.report.survey import Survey


@dataclass(frozen=True, eq=False)
class Bar:
    """A stage. `seconds` is how long its result or its failure took, whenever and wherever that was."""

    name: str
    outcome: str
    reason: str
    seconds: float = 0
    start: float | None = None
    end: float = 0

    @property
    def worked(self) -> float:
        """How long it ran in this build."""
        return self.seconds if self.start is not None and self.start < self.end else 0


@dataclass(frozen=True)
class Timeline:
    bars: dict[Node, Bar]
    began: float
    seconds: float
    critical: list[Bar]  # The longest chain of runs that each need the one before, if several stages ran.
    slowest: Bar | None  # Likewise.


def of(engine: Engine, survey: Survey) -> Timeline:
    began, arrivals = _last_build(engine, survey)
    origins, length = _end_to_end(list(arrivals.values()))

    def bar(node: Node) -> Bar:
        name, arrival = survey.short(node.name), arrivals.get(node)
        if error := survey.failures.get(node):
            message = str(error).removeprefix(f"{node.name}: ")
            reason = logs.first("error", message) or message.partition("\n")[0]
            outcome, seconds = "failed", error.seconds
        elif isinstance(node, Stage) and (done := survey.results.get(node)):
            came = arrival or done
            outcome = "failed" if done.record.passed is False else came.outcome
            reason, seconds = came.reason, done.record.seconds
        else:
            return Bar(name, "not run", "")
        if not arrival:
            return Bar(name, outcome, reason, seconds)
        end = max(0, arrival.at - origins[arrival.began])
        start = max(0, end - seconds) if arrival.outcome == "ran" else end
        return Bar(name, outcome, reason, seconds, start, end)

    bars = {node: bar(node) for node in survey.graph}
    runs = [each for each in bars.values() if each.worked]
    if len(runs) < 2:
        return Timeline(bars, began, length, [], None)
    return Timeline(bars, began, length, _critical(survey, bars), max(runs, key=lambda each: each.worked))


def _last_build(engine: Engine, survey: Survey) -> tuple[float, dict[Node, Arrival]]:
    """Returns when it began, and how stages ended in it or in the checks that followed it."""
    history, arrivals = engine.history, dict[Node, Arrival]()
    for stage, done in survey.results.items():
        if stage in survey.graph and (last := history.arrival(stage.name)) and last.key == done.key:
            arrivals[stage] = last
    for node, error in survey.failures.items():  # A failed run is work too.
        arrivals[node] = Arrival(Key(""), "ran", "", history.began, error.at)
    making = {visit.node for visit in engine.graph(survey.target.outputs)}
    began = max((arrival.began for node, arrival in arrivals.items() if node in making), default=0)
    return began, {node: arrival for node, arrival in arrivals.items() if arrival.began >= began}


def _end_to_end(arrivals: list[Arrival]) -> tuple[dict[float, float], float]:
    """Leaves out the pauses between commands: gives what to take off each one's times, and the length."""
    origins, length = {}, 0.0
    for began in sorted({arrival.began for arrival in arrivals}):
        origins[began] = began - length
        length += max(arrival.at for arrival in arrivals if arrival.began == began) - began
    return origins, length


def _critical(survey: Survey, bars: dict[Node, Bar]) -> list[Bar]:
    waits = {node: list(visit.needs) for node, visit in survey.graph.items()}
    for node, visit in survey.graph.items():
        for member in (visit.members or {}).values():
            waits[member] += visit.needs  # It cannot start until it has been listed.
            waits[node].append(member)
    lengths: dict[Node, float] = {}
    before: dict[Node, Node | None] = {}
    for node in survey.graph:
        need = before[node] = max(
            filter(lengths.__contains__, waits[node]), key=lengths.__getitem__, default=None
        )
        lengths[node] = bars[node].worked + (lengths[need] if need else 0)
    path = [max(lengths, key=lengths.__getitem__)]
    while need := before[path[-1]]:
        path.append(need)
    return [bars[node] for node in reversed(path) if bars[node].worked]
