"""`diagnose:T`: runs a package that halts after each operator, and names the first one to go wrong.

It also ranks the FP8 products by the error that each adds.
"""

import json
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import Verdict, progress
from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models import means
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.inputs.preparation import for_inputs
from ipubuild.ipu.models.reference import agreement, judgement, ranking
from ipubuild.ipu.models.reference.diagnosis import Diagnosis, Finding
from ipubuild.ipu.models.reference.fp32 import Read
from ipubuild.ipu.models.reference.parallel import cached
from ipubuild.ipu.package import decoding
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.stages.plan import Planning

_MOST_RUNS = 4  # Of a decoder's.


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


def run(context: Context, inputs: Mapping[str, Any], validation: Stage) -> None:
    given = context.engine.load(inputs, _Inputs)
    batches = samples.for_graph(given.graph, given.files, given.preparation, given.rule, "validate")
    worst = context.engine.load(validation, Verdict).details["worst"]
    batch = next(each for each in batches if worst in each.labels)
    decisions = given.planning.planned().decisions
    in_fp8 = {
        name: scale
        for name, scale in given.planning.scales.items()
        if getattr(decisions.get(("plans", name, "precision")), "value", "") == "fp8"
    }
    weights = means.reader(given.means, given.reader(given.tensors, given.location, progress))
    weights = cached(given.planning.graph, weights)
    context.say(f"Running the input that validates worst, one operator at a time: {worst}.")
    findings = _traced(given, batch, weights, in_fp8)
    context.say(_table(findings))
    wrong = next((each for each in findings if each.fault), None)
    if not wrong:
        context.say(f"All {len(findings)} results agree with FP32.")
    if in_fp8 and (not wrong or wrong.is_of_fp8):
        _rank(context, given, batch, worst, weights, in_fp8)
    if wrong:
        looped = wrong.operator in given.planning.graph.counts()
        when = f" in iteration {wrong.iteration}" if looped else ""
        raise BuildError(f"{wrong.operator} is the first operator to go wrong{when}: {wrong.fault}")


def _traced(given: _Inputs, batch: samples.Batch, weights: Read, in_fp8: dict[str, int]) -> list[Finding]:
    graph, device = given.planning.graph, Device(read(given.package))
    runs = decoding.runs(batch.inputs, [each.name for each in graph.given()])[:_MOST_RUNS]
    return Diagnosis(chain.from_iterable(map(device.trace, runs)), in_fp8).run(graph, weights, *runs)


def _table(findings: list[Finding]) -> str:
    worst: dict[str, float] = {}
    for finding in findings:
        worst[finding.operator] = max(finding.error, worst.get(finding.operator, 0))
    width = max(map(len, worst), default=0)
    return "\n".join(f"{name:{width}}  {error:4.0%} of the tolerance" for name, error in worst.items())


def _rank(
    context: Context, given: _Inputs, batch: samples.Batch, label: str, weights: Read, in_fp8: dict[str, int]
) -> None:
    shapes = {node.name: node.shape for node in given.graph.given()}
    prepared = for_inputs(given.preparation, shapes, given.rule)

    def error(outputs: ranking.Outputs, exact: ranking.Outputs) -> float:
        got, wanted = (agreement.delivered(each, batch, prepared) for each in (outputs, exact))
        rows = agreement.compare(batch.labels, got, wanted, batch.mask)
        return max(judgement.relative(each) for each in rows if each.input == label)

    context.say(
        "The relative error that each FP8 product adds to that input's outputs, with the others in FP32:"
    )
    found = dict(ranking.errors(given.planning.graph, weights, batch.inputs, in_fp8, error))
    width = max(map(len, found))
    for name in sorted(found, key=found.__getitem__, reverse=True):
        context.say(f"{name:{width}}  {found[name]:7.2%}")
    if names := ranking.worst(found):
        entries = ",\n".join(f'  {json.dumps(name)}: {{"precision": "fp16"}}' for name in names)
        file = given.planning.recipe_file
        context.say(f"These entries in {file} keep the worst in FP16:")
        context.say(f'{{"plans": {{\n{entries}\n}}}}')
