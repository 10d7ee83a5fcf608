"""`diagnose:T`: runs a package that halts after each operator, and names the first one to go wrong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.graph.ir import Graph, Repeat
from ipubuild.ipu.models import means
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.reference.diagnosis import Diagnosis
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.stages.plan import Planning


@frozen
class _Inputs:
    graph: Graph
    planning: Planning
    package: Path
    tensors: dict[str, Identity]
    means: dict[str, bytes]
    location: Location
    reader: Reader
    preparation: dict[str, Any]
    files: dict[str, Path]
    rule: str


def run(context: Context, inputs: Mapping[str, Any]) -> None:
    given = context.engine.load(inputs, _Inputs)
    graph, scales = given.planning.graph, given.planning.scales
    batch = samples.for_graph(given.graph, given.files, given.preparation, given.rule, "validate")[0]
    decisions = given.planning.planned().decisions
    in_fp8 = {
        name: scales[name]
        for name in scales
        if getattr(decisions.get(("plans", name, "precision")), "value", "") == "fp8"
    }
    context.say(f"Running {', '.join(batch.labels)}, one operator at a time.")
    diagnosis = Diagnosis(Device(read(given.package)).trace(batch.inputs), in_fp8)
    weights = means.reader(given.means, given.reader(given.tensors, given.location, progress))
    findings = diagnosis.run(graph, weights, batch.inputs)
    worst: dict[str, float] = {}
    for finding in findings:
        worst[finding.operator] = max(finding.error, worst.get(finding.operator, 0))
    width = max(map(len, worst), default=0)
    context.say("\n".join(f"{name:{width}}  {error:4.0%} of the tolerance" for name, error in worst.items()))
    if findings and (last := findings[-1]).fault:
        loops = [node for node in graph.nodes if isinstance(node, Repeat)]
        looped = any(node.name == last.operator for loop in loops for node in loop.body)
        when = f" in iteration {last.iteration}" if looped else ""
        raise BuildError(f"{last.operator} is the first operator to go wrong{when}: {last.fault}")
    context.say(f"All {len(findings)} results agree with FP32.")
