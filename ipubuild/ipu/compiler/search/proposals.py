"""The edits that a round of search considers, in a fixed order."""

import json
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from ipubuild.ipu.compiler.graph import ir as graph
from ipubuild.ipu.compiler.plan.choices import Decision
from ipubuild.ipu.compiler.plan.planner import Planned
from ipubuild.ipu.compiler.plan.recipe import Path, plain, shown
from ipubuild.ipu.compiler.plan.refine.donation import POLICIES

Edit = dict[Path, Any]
_OF_CASTS = ("cast_before_copies", "cast_storage")


@frozen
class Precisions:
    """Whose precision a search may change: products that are FP16 by default, and those that are FP8."""

    of_activations: bool = False
    of_weights: bool = False

    def allow(self, path: Path, made: Decision) -> bool:
        return not is_precision(path) or (self.of_activations if made.default == "fp16" else self.of_weights)


def is_precision(path: Path) -> bool:
    return path[0] == "plans" and path[-1] == "precision"


def series(incumbent: Planned, precisions: Precisions) -> Iterator[list[Edit]]:
    """Every alternative of every decision. Before those, the casts change all together.

    A decision's leaner values are one series, in the planner's order. Any other edit is a series of its own.
    """
    decisions = {
        path: made
        for path, made in sorted(incumbent.decisions.items())
        if (made.others or made.leaner) and precisions.allow(path, made)
    }
    together: dict[tuple[str, Any], Edit] = {}
    for path, made in decisions.items():
        for other in made.others if path[0] in _OF_CASTS else ():
            together.setdefault((path[0], other), {})[path] = other
    yield from ([edit] for edit in together.values() if len(edit) > 1)
    for path, made in decisions.items():
        boundary = ("open_boundaries", made.operation)
        for other in made.others:
            yield [{path: other}]
            if path[0] == "plans" and boundary in decisions:
                yield [{path: other, boundary: not decisions[boundary].value}]
        if made.leaner:
            yield [{path: other} for other in made.leaner]


def twin(edit: Edit, edited: Planned, source: graph.Graph) -> Edit:
    """For a change of layout, the flip of cast storage in that operator and its direct consumers.

    It is empty if none of their casts could reuse its input.
    """
    made = edited.decisions
    changed = {
        made[path].operation for path in edit if path[0] in ("plans", "open_boundaries") and path in made
    }
    changed |= {node.name for node in source.operations() if changed & {*node.operands}}
    sites = [each for path, each in made.items() if path[:2] == ("cast_storage", "sites") and each.others]
    able = changed & {each.operation for each in sites}
    paths = [("cast_storage", "operators", name) for name in sorted(able)]
    return {path: POLICIES[1 - POLICIES.index(made[path].value)] for path in paths}


def spelled_out(edit: Edit, incumbent: Planned, edited: Planned) -> Edit:
    """If it has a choice of no one operator, such as `budget`, the operators' choices that it changes."""
    before = incumbent.decisions
    if all(before[path].operation for path in edit if path in before):
        return edit
    changed = {
        path: made.value
        for path, made in sorted(edited.decisions.items())
        if made.operation and path in before and made.value != before[path].value
    }
    return changed or edit


def entries(edit: Edit) -> tuple[str, ...]:
    return tuple(f"{shown(path)} = {json.dumps(plain(value))}" for path, value in edit.items())


def described(edit: Edit) -> str:
    if len(edit) > 3:
        kinds = {path[-1] if path[0] == "plans" else path[0] for path in edit}
        return f"{len(edit)} edits to {', '.join(sorted(kinds))}"
    return ", ".join(entries(edit))
