"""The stage graph and the timeline of the last build that did any work for a target."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.declare.walk import Visit
from ipubuild.core.engine.build import Engine
from ipubuild.core.events import Arrival
from ipubuild.core.tasks.report.survey import Survey

_OUTCOMES = ("failed", "not run", "ran", "remote", "local")  # A family shows the first that any member has.


@dataclass(frozen=True)
class Bar:
    """A stage. `seconds` is how long its result took to make, whenever and wherever that was."""

    name: str
    outcome: str
    reason: str
    seconds: float = 0
    start: float | None = None
    end: float = 0


@dataclass(frozen=True, eq=False)
class Box:
    """A stage or a family, at its place in the graph."""

    name: str
    bars: list[Bar]
    family: bool
    column: int
    row: int
    needs: list["Box"]

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(bar.outcome for bar in self.bars)
        return {outcome: found[outcome] for outcome in _OUTCOMES if found[outcome]}

    @property
    def outcome(self) -> str:
        return next(iter(self.counts))

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(bar.reason for bar in self.bars if bar.outcome == self.outcome))


def describe(engine: Engine, survey: Survey) -> dict[str, Any]:
    graph, results = survey.graph, survey.results
    making = {visit.node for visit in engine.graph(survey.target.outputs)}
    last = {stage: engine.history.arrival(stage.name) for stage in results if stage in graph}
    arrivals = {stage: each for stage, each in last.items() if each and each.key == results[stage].key}
    began = max((arrival.began for stage, arrival in arrivals.items() if stage in making), default=0)
    began = engine.history.began if making & survey.failures.keys() else began  # A failed run is work too.
    recent = {stage: arrival for stage, arrival in arrivals.items() if arrival.began >= began}
    origins, length = _end_to_end(list(recent.values()))

    def bar(node: Node) -> Bar:
        name = survey.short(node.name)
        if error := survey.failures.get(node):
            return Bar(name, "failed", str(error).removeprefix(f"{node.name}: ").partition("\n")[0])
        if not isinstance(node, Stage) or not (done := results.get(node)):
            return Bar(name, "not run", "")
        failed, seconds = "failed" if done.record.passed is False else "", done.record.seconds
        if not (arrival := recent.get(node)):
            return Bar(name, failed or done.outcome, done.reason, seconds)
        end = arrival.at - origins[arrival.began]
        start = end - seconds if arrival.outcome == "ran" else end
        return Bar(name, failed or arrival.outcome, arrival.reason, seconds, max(0, start), max(0, end))

    boxes: dict[Node, Box] = {}
    rows = Counter[int]()
    for node, needs in _folded(graph).items():
        members = graph[node].members
        if members == {}:  # Such as the leaner plans of a model that fits.
            continue
        before = [boxes[need] for need in needs if need in boxes]
        column = max((box.column + 1 for box in before), default=0)
        bars = list(map(bar, members.values())) if members else [bar(node)]
        boxes[node] = Box(survey.short(node.name), bars, bool(members), column, rows[column], before)
        rows[column] += 1
    counts = Counter(bar(node).outcome for node in graph if isinstance(node, Stage))
    return {"boxes": list(boxes.values()), "counts": counts, "began": began, "seconds": length}


def _stages(visit: Visit) -> list[Stage]:
    return [visit.node] if isinstance(visit.node, Stage) else list((visit.members or {}).values())


def _folded(graph: dict[Node, Visit]) -> dict[Node, list[Node]]:
    """What each box needs. A family stands for its members, but for one that is also read from outside it."""
    members = {stage for visit in graph.values() for stage in (visit.members or {}).values()}
    needs = {}
    for node, visit in graph.items():
        parts = dict.fromkeys([node, *_stages(visit)])
        needs[node] = list({need: None for part in parts for need in graph[part].needs if need not in parts})
    shown = graph.keys() - members
    for node in reversed(graph):
        shown.update(needs[node] if node in shown else ())
    return {node: needs[node] for node in graph if node in shown}


def _end_to_end(arrivals: list[Arrival]) -> tuple[dict[float, float], float]:
    """Leaves out the pauses between commands: gives what to take off each one's times, and the length."""
    origins, length = {}, 0.0
    for began in sorted({arrival.began for arrival in arrivals}):
        origins[began] = began - length
        length += max(arrival.at for arrival in arrivals if arrival.began == began) - began
    return origins, length
