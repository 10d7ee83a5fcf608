"""The stage graph and the timeline of the last build that did any work for a target."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.stage import Family, Node, Stage
from ipubuild.engine.declare.target import Target
from ipubuild.engine.declare.walk import Visit
from ipubuild.engine.events import Arrival

_OUTCOMES = ("ran", "remote", "local")


@dataclass(frozen=True)
class Bar:
    """A stage. `seconds` is how long its result took to make, whenever and wherever that was."""

    name: str
    outcome: str
    reason: str
    seconds: float
    start: float | None = None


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
        return next(iter(self.counts), "local")

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(bar.reason for bar in self.bars if bar.outcome == self.outcome))


def describe(engine: Engine, target: Target) -> dict[str, Any]:
    making = {visit.node for visit in engine.build(target.outputs)}
    results = engine.results()
    judged = [node for node in target.nodes() if node in results]
    graph = {visit.node: visit for visit in engine.build([target.outputs, judged])}
    last = {node: engine.arrival(node.name) for node in graph if isinstance(node, Stage)}
    arrivals = {stage: each for stage, each in last.items() if each and each.key == results[stage].key}
    began = max((arrival.began for stage, arrival in arrivals.items() if stage in making), default=0)
    recent = {stage: arrival for stage, arrival in arrivals.items() if arrival.began >= began}
    origins, length = _end_to_end(list(recent.values()))

    def bar(stage: Stage) -> Bar:
        name, seconds = stage.name.removeprefix(f"{target.name}/"), results[stage].record.seconds
        if not (arrival := recent.get(stage)):
            return Bar(name, "local", "unchanged", seconds)
        end = arrival.at - origins[arrival.began]
        start = end - seconds if arrival.outcome == "ran" else end
        return Bar(name, arrival.outcome, arrival.reason, seconds, max(0, start))

    boxes: dict[Node, Box] = {}
    rows = Counter[int]()
    for node, needs in _folded(graph).items():
        before = [boxes[need] for need in needs]
        column = max((box.column + 1 for box in before), default=0)
        name, bars = node.name.removeprefix(f"{target.name}/"), list(map(bar, _stages(graph[node])))
        boxes[node] = Box(name, bars, isinstance(node, Family), column, rows[column], before)
        rows[column] += 1
    counts = Counter(bar.outcome for box in boxes.values() for bar in box.bars)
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
