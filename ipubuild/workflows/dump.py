"""`dump:T stage=S`: a stage's output, for reading."""

import json
from pathlib import Path
from typing import cast

from ipubuild.compiler.backend.dump import dump_placement, dump_program
from ipubuild.compiler.backend.placement import Placement
from ipubuild.compiler.graph import dump as graph_dump
from ipubuild.compiler.graph.ir import Graph
from ipubuild.compiler.low import dump as low_dump
from ipubuild.compiler.low.ir import Low
from ipubuild.compiler.mid import dump as mid_dump
from ipubuild.compiler.mid.ir import Mid
from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Family, Node, Stage
from ipubuild.engine.key.resolver import Job
from ipubuild.errors import BuildError, suggestion
from ipubuild.package.program import Program
from ipubuild.package.read import read
from ipubuild.package.summary import describe
from ipubuild.store.blob import Blob, Tree, leaves

_LEVELS = {"mid": "plan", "low": "expand"}


def run(context: Context) -> None:
    target, engine = context.target, context.engine
    if not (asked := context.variables.get("stage")):
        names = ", ".join(node.name.removeprefix(f"{target.name}/") for node in target.nodes())
        raise BuildError(f"Say which stage to print: dump:{target.name} stage=S, where S is one of {names}.")
    name, _, member = asked.removeprefix(f"{target.name}/").partition("/")
    name = _LEVELS.get(name, name)
    node = target.stage(name)
    if member:
        members = engine.members(node) if isinstance(node, Family) else {}
        if member not in members:
            raise BuildError(f"{node.name} has no member {member!r}. {suggestion(member, members)}")
        node = members[member]
    context.say(_text(engine, name, node) if isinstance(node, Stage) else _listing(engine, node))


def _text(engine: Engine, name: str, stage: Stage) -> str:
    match name:
        case "graph":
            return graph_dump.dump(engine.load(stage, Graph))
        case "plan":
            return mid_dump.dump(engine.load(stage["mid"], Mid))
        case "expand":
            return low_dump.dump(engine.load(stage["low"], Low))
        case "place":
            return dump_placement(engine.load(stage.args["low"], Low), engine.load(stage, Placement))
        case "schedule":
            return dump_program(engine.load(stage, Program))
        case "package":
            return describe(read(engine.load(stage, Path)))
        case _:
            return _listing(engine, stage)


def _listing(engine: Engine, node: Node) -> str:
    """Plain values as JSON, and anything else by its size and digest."""

    def line(name: str, blob: Blob) -> str:
        if blob.kind == "text":
            return f"{name}  {engine.store.blobs.read(blob).decode()}"
        if blob.kind == "value" and b"\0" not in (data := engine.store.blobs.read(blob)):
            return f"{name}  {json.dumps(json.loads(data), indent=None if name else 2, ensure_ascii=False)}"
        return f"{name}  {blob.size:,} bytes  {blob.digest}"

    def lines(job: Job) -> str:
        return "\n".join(line(name, blob).strip() for name, blob in leaves(cast(Tree, job.inputs)))

    return engine.reading(node, lines)
