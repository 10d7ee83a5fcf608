"""Names an edit together with the part of the program that decides its gain."""

from collections import defaultdict

from blake3 import blake3

from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.search.proposals import Edit, entries


class Neighbourhoods:
    """An operator's has its own values, and those of the operators that it reads or that read it."""

    def __init__(self, planned: Planned) -> None:
        self._decisions, values = planned.decisions, planned.mid.values
        self._formats: dict[str, list[str]] = defaultdict(list)
        for name, value in sorted(values.items()):
            self._formats[value.operation].append(f"{name} {value.precision} {value.layout!r} {value.alias}")
        self._near = {operation: {operation} for operation in self._formats}
        for step in planned.mid.steps:
            met = {values[name].operation for name in (*step.operands, *step.results)}
            for operation in met:
                self._near[operation] |= met

    def key(self, edits: list[Edit]) -> str:
        """A choice of no operator, or of one with no values of its own, depends on the whole program."""
        operations = [self._decisions[path].operation for edit in edits for path in edit]
        near = {each for operation in operations for each in self._near.get(operation, self._near)}
        parts = list(map(entries, edits)), [self._formats[operation] for operation in sorted(near)]
        return blake3(repr(parts).encode()).hexdigest(8)
