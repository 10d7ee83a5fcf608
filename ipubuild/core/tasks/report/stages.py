"""The stage graph, in which a family, or the stages of a `foreach` table, are one box."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.declare.walk import Visit
from ipubuild.core.engine.build import Engine
from ipubuild.core.tasks.report import timeline
from ipubuild.core.tasks.report.survey import Survey
from ipubuild.core.tasks.report.timeline import Bar

_OUTCOMES = ("failed", "ran", "not run", "remote", "local")  # A group shows the first that any member has.
_LONGEST_LABEL = 32
_LETTER, _SMALL_LETTER, _PADDING, _NARROWEST, _GAP = 7.3, 6, 16, 76, 26  # Pixels.


@dataclass(eq=False)
class Box:
    """A stage or a group, at its place in the graph."""

    name: str
    bars: list[Bar]
    is_group: bool
    column: int
    row: int
    needs: list["Box"]
    left: int = 0
    width: int = 0

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(bar.outcome for bar in self.bars)
        return {outcome: found[outcome] for outcome in _OUTCOMES if found[outcome]}

    @property
    def outcome(self) -> str:
        return next(iter(self.counts))

    @property
    def why(self) -> str:
        """The first reasons for its outcome, and what became of a group's other members."""
        outcome = self.outcome
        reasons = list(dict.fromkeys(bar.reason for bar in self.bars if bar.outcome == outcome))
        others = ", ".join(f"{count:,} {each}" for each, count in self.counts.items() if each != outcome)
        return "; ".join(
            filter(None, [*(each.rstrip(".") for each in reasons[:2]), "…" if reasons[2:] else "", others])
        )

    @property
    def label(self) -> str:
        half = _LONGEST_LABEL // 2
        return (
            self.name if len(self.name) <= _LONGEST_LABEL else f"{self.name[: half - 1]}…{self.name[-half:]}"
        )

    @property
    def caption(self) -> str:
        share = f"{self.counts[self.outcome]:,} of {len(self.bars):,} " if self.is_group else ""
        return share + self.outcome


def describe(engine: Engine, survey: Survey, warned: Container[str]) -> dict[str, Any]:
    """`warned` has the short names of the stages with warnings."""
    graph, times = survey.graph, timeline.of(engine, survey)

    def interest(bar: Bar) -> tuple[int, bool, float]:
        return _OUTCOMES.index(bar.outcome), bar.name not in warned, -bar.worked

    shown = _without_members(graph)
    columns: dict[Node, int] = {}
    for node, needs in shown.items():
        columns[node] = max((columns[need] + 1 for need in needs), default=0)
    boxes: dict[Node, Box] = {}
    rows = Counter[int]()
    for name, nodes in _grouped(columns).items():
        members = graph[nodes[0]].members
        parts = members.values() if members else nodes
        bars, column = sorted((times.bars[part] for part in parts), key=interest), columns[nodes[0]]
        box = Box(survey.short(name), bars, bool(members) or len(nodes) > 1, column, rows[column], [])
        boxes |= dict.fromkeys(nodes, box)
        rows[column] += 1
    for node, box in boxes.items():
        box.needs = list(dict.fromkeys([*box.needs, *(boxes[need] for need in shown[node])]))
    placed = list(dict.fromkeys(boxes.values()))
    counts = Counter(bar.outcome for node, bar in times.bars.items() if isinstance(node, Stage))
    critical = list({box: None for bar in times.critical for box in placed if bar in box.bars})
    return {"boxes": placed, "width": _spread(placed), "critical": critical, "counts": counts, "times": times}


def _without_members(graph: dict[Node, Visit]) -> dict[Node, list[Node]]:
    """What each node needs. A family stands for its members, but for one that is read from outside it."""
    members = {stage for visit in graph.values() for stage in (visit.members or {}).values()}
    empty = {node for node, visit in graph.items() if visit.members == {}}  # Such as unneeded leaner plans.
    needs = {}
    for node, visit in graph.items():
        parts = dict.fromkeys([node, *(visit.members or {}).values()])
        needs[node] = list({need: None for part in parts for need in graph[part].needs if need not in parts})
    shown = graph.keys() - members
    for node in reversed(graph):
        shown.update(needs[node] if node in shown else ())
    shown -= empty
    return {node: [need for need in needs[node] if need in shown] for node in graph if node in shown}


def _grouped(columns: dict[Node, int]) -> dict[str, list[Node]]:
    """Stages are a group if they are all that is named `T/NAME/...`, and lie in one column."""

    def folders(node: Node) -> list[str]:
        words = node.name.split("/")
        return ["/".join(words[:count]) for count in range(2, len(words) + 1)]

    below = defaultdict[str, list[Node]](list)
    for node in columns:
        for folder in folders(node):
            below[folder].append(node)
    groups = {
        folder
        for folder, nodes in below.items()
        if len(nodes) > 1
        and len({columns[node] for node in nodes}) == 1
        and all(isinstance(node, Stage) and node.name != folder for node in nodes)
    }
    found = defaultdict[str, list[Node]](list)
    for node in columns:
        found[next(filter(groups.__contains__, folders(node)), node.name)].append(node)
    return found


def _spread(boxes: list[Box]) -> int:
    """Makes each column as wide as its words, and returns the width of them all."""
    left = 0
    for column in sorted({box.column for box in boxes}):
        own = [box for box in boxes if box.column == column]
        words = max(max(_LETTER * len(box.label), _SMALL_LETTER * len(box.caption)) for box in own)
        width = max(_NARROWEST, round(words) + _PADDING)
        for box in own:
            box.left, box.width = left, width
        left += width + _GAP
    return max(0, left - _GAP)
