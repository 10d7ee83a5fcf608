"""Judges a package: runs it on the simulator, and compares the results with the right ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ipubuild.core.declare.results import Verdict, figure, progress
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.inputs import expected as saved_outputs
from ipubuild.ipu.models.inputs import pooling, samples
from ipubuild.ipu.models.inputs.preparation import for_inputs
from ipubuild.ipu.models.reference import agreement, judgement
from ipubuild.ipu.models.reference.outputs import Outputs, Reference
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.sandbox import Overflow
from ipubuild.ipu.sim.simulate import Simulator

_NOISE = (
    "These real weights were judged on seeded noise, which says little. Name real inputs in validate.inputs."
)
_DIAGNOSE = (
    "The target's diagnose task looks for the operator at fault, and ranks FP8 products by their errors."
)


def validate(
    package: Path,
    graph: Graph,
    preparation: dict[str, Any],
    files: dict[str, Path],
    expected: dict[str, Path],
    rule: str,
    limits: judgement.Limits,
    has_real_weights: bool,
    reference: Reference | None = None,
    singly: bool = False,
) -> Verdict:
    """It has `expected` or a `reference`. With `singly`, that took one image or text at a time."""
    batches = samples.for_graph(graph, files, preparation, rule, "validate")
    opened = read(package)
    taken = {each.name: each.shape for each in opened.program.host.inputs}
    prepared = for_inputs(preparation, taken, rule)
    right: Iterable[Outputs]
    if reference:
        against, right = reference.whose, reference.grouped(batches) if singly else reference.runs
    else:
        against, first = "validate.expected", next(iter(taken.values()))
        shapes = pooling.shapes(opened.program.outputs, first, prepared)
        right = saved_outputs.for_batches(batches, expected, shapes, first[0] if preparation else 1)
    results = []
    progress(0, len(batches), "simulating")
    try:
        for outputs in Simulator(opened).run([batch.inputs for batch in batches]):
            results.append(outputs)
            progress(len(results), len(batches), "simulating")
    except Overflow as error:
        labels = batches[len(results)].labels
        return Verdict(False, f"On {', '.join(labels)}, {error}", {"worst": labels[0]})
    found: list[agreement.Agreement] = []
    for batch, outputs, wanted in zip(batches, results, right, strict=True):
        outputs = agreement.delivered(outputs, batch, prepared)
        if reference:
            wanted = agreement.delivered(wanted, batch, prepared)
        else:  # It has nothing for the copies, even of an output with several rows for each image.
            outputs = {name: outputs[name][: len(array)] for name, array in wanted.items()}
        found += agreement.compare(batch.labels, outputs, wanted, batch.mask)
    passed, summary, details = judgement.judge(found, limits)
    figure("cosine", round(details["lowest_cosine"], 6))  # Further digits depend on BLAS.
    if "agreement" in details:
        figure("agreement", details["agreement"])
    on_noise = bool(has_real_weights and batches[0].inputs and samples.are_seeded(files, preparation))
    headline, *more = summary.split("\n")
    summary = "\n".join(
        [
            headline + f", against {against}" * bool(against),
            *more,
            *[_NOISE] * on_noise,
            *[_DIAGNOSE] * (not passed),
        ]
    )
    return Verdict(passed, summary, details | {"on_noise": on_noise})
