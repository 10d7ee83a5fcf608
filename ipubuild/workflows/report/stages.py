"""The stage graph and the timeline of the last build that did any work for a target."""

from collections import Counter, deque
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from ipubuild.engine.build import Engine
from ipubuild.engine.declare.stage import Family, Node, Stage, Target, in_order, needs
from ipubuild.engine.history import ARRIVALS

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
    built = _graph(engine, in_order(target.outputs, engine.project.target))
    graph = _graph(engine, [*built, *(node for node in target.nodes() if node in engine.done)])
    arrivals = {
        stage: arrival
        for node in graph
        for stage in _stages(engine, node)
        if (arrival := engine.history.get(ARRIVALS, stage.name)) and arrival["key"] == engine.done[stage].key
    }
    making = {stage for node in built for stage in _stages(engine, node)}
    began = max((arrivals[stage]["began"] for stage in making & arrivals.keys()), default=0)
    recent = {stage: arrival for stage, arrival in arrivals.items() if arrival["began"] >= began}
    origins, length = _end_to_end(list(recent.values()))

    def bar(stage: Stage) -> Bar:
        name, seconds = stage.name.removeprefix(f"{target.name}/"), engine.done[stage].record.seconds
        if not (arrival := recent.get(stage)):
            return Bar(name, "local", "unchanged", seconds)
        end = arrival["at"] - origins[arrival["began"]]
        start = end - seconds if arrival["outcome"] == "ran" else end
        return Bar(name, arrival["outcome"], arrival["reason"], seconds, max(0, start))

    boxes: dict[Node, Box] = {}
    rows = Counter[int]()
    for node in TopologicalSorter(graph).static_order():
        before = [boxes[need] for need in graph[node]]
        column = max((box.column + 1 for box in before), default=0)
        name, bars = node.name.removeprefix(f"{target.name}/"), list(map(bar, _stages(engine, node)))
        boxes[node] = Box(name, bars, isinstance(node, Family), column, rows[column], before)
        rows[column] += 1
    counts = Counter(bar.outcome for box in boxes.values() for bar in box.bars)
    return {"boxes": list(boxes.values()), "counts": counts, "began": began, "seconds": length}


def _stages(engine: Engine, node: Node) -> list[Stage]:
    return list(engine.members(node).values()) if isinstance(node, Family) else [node]


def _graph(engine: Engine, nodes: list[Node]) -> dict[Node, list[Node]]:
    """What each node needs, and so on. A family also needs what its members do."""
    graph: dict[Node, list[Node]] = {}
    pending = deque(nodes)
    while pending:
        if (node := pending.popleft()) not in graph:
            parts = [node, *_stages(engine, node)]
            found = (need for part in parts for need in needs(part, engine.project.target))
            graph[node] = [need for need in dict.fromkeys(found) if need not in parts]
            pending += graph[node]
    return graph


def _end_to_end(arrivals: list[dict[str, Any]]) -> tuple[dict[float, float], float]:
    """Leaves out the pauses between commands: gives what to take off each one's times, and the length."""
    origins, length = {}, 0.0
    for began in sorted({arrival["began"] for arrival in arrivals}):
        origins[began] = began - length
        length += max(arrival["at"] for arrival in arrivals if arrival["began"] == began) - began
    return origins, length
