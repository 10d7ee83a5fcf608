"""The edits that a round of search considers, in a fixed order."""

import json
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from ipubuild.compiler.graph import ir as graph
from ipubuild.compiler.plan.donation import POLICIES
from ipubuild.compiler.plan.planner import Planned
from ipubuild.compiler.plan.recipe import Path, plain, shown

Edit = dict[Path, Any]
_SINGLY = (
    "cast_before_copies",
    "cast_storage",
    "packing_rows",
    "packing",
    "parallel_reductions",
    "disjoint_copy_sources",
)


def edits(incumbent: Planned, fp8_attention: bool, fits: bool = True) -> Iterator[Edit]:
    offered = {
        path: made if fits else evolve(made, others=made.others + made.leaner)
        for path, made in incumbent.decisions.items()
    }
    decisions = {path: made for path, made in sorted(offered.items()) if made.others}

    def singles(table: str) -> list[Edit]:
        return [
            {path: other} for path, made in decisions.items() if path[0] == table for other in made.others
        ]

    for table in _SINGLY[:2]:
        yield {path: value for edit in singles(table) for path, value in edit.items()}
    for table in _SINGLY:
        yield from singles(table)
    yield from singles("open_boundaries")
    for edit in singles("plans"):
        (path,) = edit
        if path[2] == "precision" and not fp8_attention:
            continue
        yield edit
        if (boundary := ("open_boundaries", decisions[path].operation)) in decisions:
            yield edit | {boundary: decisions[boundary].others[0]}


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
    paths = [
        ("cast_storage", "operators", name) for name in sorted(changed & {each.operation for each in sites})
    ]
    return {path: POLICIES[1 - POLICIES.index(made[path].value)] for path in paths}


def described(edit: Edit) -> str:
    if len(edit) > 3:
        return f"{len(edit)} edits to {', '.join(sorted({path[0] for path in edit}))}"
    return ", ".join(f"{shown(path)} = {json.dumps(plain(value))}" for path, value in edit.items())
