"""`dump:T stage=S`: a stage's output, for reading."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from ipubuild.core import codec
from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.declare.walk import walk
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.events import StageFailed
from ipubuild.core.key.content import Resolved
from ipubuild.core.store.blob import Blob, Tree, leaves
from ipubuild.core.tasks.checks.difference import of_texts
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.backend.dump import dump_placement, dump_program
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.graph import dump as graph_dump
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.low import dump as low_dump
from ipubuild.ipu.compiler.low.ir import Low
from ipubuild.ipu.compiler.mid import dump as mid_dump
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.package import changes, diff
from ipubuild.ipu.package.program import Program
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import describe

# By the stage's function, and the name of the output.
_LISTINGS: dict[tuple[str, str], tuple[Any, Callable[[Any], str]]] = {
    ("ipubuild.ipu.stages.graph:build", ""): (Graph, graph_dump.dump),
    ("ipubuild.ipu.stages.onnx:graph", ""): (Graph, graph_dump.dump),
    ("ipubuild.ipu.stages.tower:build", ""): (Graph, graph_dump.dump),
    ("ipubuild.ipu.stages.centre:centre", "graph"): (Graph, graph_dump.listing),
    ("ipubuild.ipu.stages.plan:plan", "mid"): (Mid, mid_dump.dump),
    ("ipubuild.ipu.stages.expand:expand", "low"): (Low, low_dump.dump),
}
_LEVELS = {"mid": "plan", "low": "expand"}
_AFTER_PLANNING = ("plan", "expand", "kernel", "link", "place", "schedule", "weights")


def run(context: Context) -> None:
    target, engine = context.target, context.engine
    if not (asked := context.variables.get("stage")):
        names = ", ".join(node.name.removeprefix(f"{target.name}/") for node in target.nodes())
        raise BuildError(f"Say which stage to print: dump:{target.name} stage=S, where S is one of {names}.")
    name, _, member = asked.removeprefix(f"{target.name}/").partition("/")
    name = _LEVELS.get(name, name)
    node = _as_delivered(context, name)
    if member and name == "plan" and isinstance(node, Stage):
        context.say(_after_pass(context, node, member))
        return
    if member:
        members = engine.members(node) if isinstance(node, Family) else {}
        if member not in members:
            raise BuildError(f"{node.name} has no member {member!r}. {suggestion(member, members)}")
        node = members[member]
    context.say(_text(context, name, node) if isinstance(node, Stage) else _listing(context, node))


def compare(stage: Stage, output: str, a: bytes, b: bytes) -> list[str]:
    """Says how two outputs of one of the compiler's stages differ, in the terms of its listing."""
    if (stage.function, output) == ("ipubuild.ipu.stages.schedule:schedule", "program"):
        return list(diff.sections(changes.of_programs(codec.decode(a, Program), codec.decode(b, Program))))
    if listing := _LISTINGS.get((stage.description(), output)):
        kind, dump = listing
        return of_texts(dump(codec.decode(a, kind)), dump(codec.decode(b, kind)))
    return []


def _as_delivered(context: Context, name: str) -> Node:
    """If a leaner plan took the first one's place, its node. A plan that cannot fit can still be read."""
    node, leaner = context.target.stage(name), f"{context.target.name}/leaner"
    family = next((each for each in context.target.nodes() if each.name == leaner), None)
    if not isinstance(family, Family) or name not in _AFTER_PLANNING:
        return node
    try:
        members = context.engine.members(family)
        context.engine.settle([member.args["program"] for member in members.values()])
    except StageFailed:
        if name in ("place", "schedule"):
            raise
        return node
    return next((visit.node for visit in walk(members) if visit.node.name == f"{leaner}/{name}"), node)


def _after_pass(context: Context, plan: Stage, name: str) -> str:
    """It runs the passes again, so that it can show those before one that fails."""
    from ipubuild.ipu.compiler.plan import planner  # It takes as long to import as the rest of a dump.
    from ipubuild.ipu.compiler.plan.lower.walk import Lowered
    from ipubuild.ipu.compiler.plan.recipe import parse
    from ipubuild.ipu.stages.plan import Planning

    planning = context.engine.load(plan.args, Planning)
    recipe, names = parse(planning.recipe), []
    with suppress(BuildError):
        recipe = planning.planned(drop_stale=True).recipe
    for done in planner.run(planning.graph, planning.machine, planning.scales, recipe):
        if done.name == name:
            program = done.program.mid if isinstance(done.program, Lowered) else done.program
            return graph_dump.listing(program) if isinstance(program, Graph) else mid_dump.dump(program)
        names.append(done.name)
    raise BuildError(f"The planner has no pass {name!r}. Its passes are {', '.join(names[1:])}.")


def _text(context: Context, name: str, stage: Stage) -> str:
    engine = context.engine
    for (function, output), (kind, dump) in _LISTINGS.items():
        if stage.function == function:
            return dump(engine.load(stage[output] if output else stage, kind))
    match name:
        case "place":
            return dump_placement(engine.load(stage.args["low"], Low), engine.load(stage, Placement))
        case "schedule":
            return dump_program(engine.load(stage["program"], Program))
        case "package":
            return describe(read(engine.load(stage, Path)))
    return _listing(context, stage)


def _listing(context: Context, node: Node) -> str:
    """Plain values as JSON, and anything else by its size and digest."""
    blobs = context.cache.store.blobs

    def line(name: str, blob: Blob) -> str:
        if blob.kind == "text":
            return f"{name}  {blobs.read(blob).decode()}"
        if blob.kind == "value" and b"\0" not in (data := blobs.read(blob)):
            return f"{name}  {json.dumps(json.loads(data), indent=None if name else 2, ensure_ascii=False)}"
        return f"{name}  {blob.size:,} bytes  {blob.digest}"

    def lines(outputs: Resolved) -> str:
        return "\n".join(line(name, blob).strip() for name, blob in leaves(cast(Tree, outputs)))

    return context.engine.read(node, lines)
