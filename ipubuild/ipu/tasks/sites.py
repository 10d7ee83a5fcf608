"""`sites:T`: everything that a recipe can name, with its present value and what others would cost."""

import json
from collections.abc import Mapping
from typing import Any

from attrs import asdict

from ipubuild.core.declare.stage import Stage
from ipubuild.core.tasks.context import Context
from ipubuild.ipu import pipeline
from ipubuild.ipu.compiler.plan.recipe import plain, shown
from ipubuild.ipu.compiler.search.shares import Share, shares
from ipubuild.ipu.stages.alternatives import Alternatives, Estimate
from ipubuild.ipu.stages.plan import Planning

_LONGEST = 72


def run(context: Context, planning: Mapping[str, Any]) -> None:
    """Entries that name nothing are passed over, since this is how their author finds the right names."""
    given = context.engine.load(planning, Planning)
    planned = given.planned(drop_stale=True)
    found = _alternatives(context, planning, shares(given.graph, context.jobs))
    assert found.present
    values = planned.mid.values
    names = ["", *(node.name for node in given.graph.operations())]
    lines: dict[str, list[str]] = {name: [] for name in names}
    for path, made in planned.decisions.items():
        line = f"{'*' if made.value != made.default else ' '} {shown(path)} = {_short(made.value)}"
        if path[:2] == ("owners", "results") and path[2] in values:
            line += f"  # {values[path[2]].precision} {values[path[2]].layout}"
        others = zip((*made.others, *made.leaner), found.others.get(shown(path), []), strict=True)
        section = lines.setdefault(made.operation, [])
        section.append(line)
        for value, estimate in others:
            section.append(f"      or {_short(value)}: {_against(estimate, found.present)}")
    sections = [f"{name or 'defaults'}\n  " + "\n  ".join(each) for name, each in lines.items() if each]
    notes = [
        f"* marks what {given.recipe_file} changes.",
        f"Estimated: {found.present.cycles:,} cycles, and {found.present.size:,} B on the fullest tile.",
    ]
    context.say("\n".join([*sections, *notes]))


def _alternatives(context: Context, planning: Mapping[str, Any], shares: list[Share]) -> Alternatives:
    def estimating(share: Share) -> Stage:
        args = {"planning": planning, "share": asdict(share), "memo": pipeline.GEOMETRY}
        name = f"alternatives{share.index}"
        return pipeline.stage(
            context.target.name, name, "stages.alternatives:estimate", args, pool="candidate"
        )

    parts = context.engine.load(list(map(estimating, shares)), list[Alternatives])
    return Alternatives(
        parts[0].present, {path: each for part in parts for path, each in part.others.items()}
    )


def _against(estimate: Estimate | None, present: Estimate) -> str:
    if not estimate:
        return "cannot be planned"
    cycles, size = estimate.cycles, estimate.size
    return f"{cycles:,} cycles ({cycles - present.cycles:+,}), {size:,} B ({size - present.size:+,})"


def _short(value: Any) -> str:
    text = json.dumps(plain(value))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
