"""Judges a package: runs it on the simulator, and compares the results with the right ones."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import Verdict, figure, progress
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader
from ipubuild.ipu.models.inputs import expected as saved_outputs
from ipubuild.ipu.models.inputs import pooling, samples
from ipubuild.ipu.models.inputs.preparation import for_inputs
from ipubuild.ipu.models.reference import agreement, background, judgement
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.sandbox import Overflow
from ipubuild.ipu.sim.simulate import Simulator

_NOISE = (
    "These real weights were judged on seeded noise, which says little. Name real inputs in validate.inputs."
)
_DIAGNOSE = (
    "The target's diagnose task looks for the operator at fault, and ranks FP8 products by their errors."
)


@frozen
class Reference:
    """A model's own evaluator, for one that was imported. `function` takes its location and the rest.

    It gives the evaluator, and what the verdict should say of that.
    """

    function: Callable[..., tuple[Callable[[dict[str, samples.Array]], dict[str, samples.Array]], str]]
    content: str
    sizes: dict[str, int]
    context: int


def validate(
    package: Path,
    graph: Graph,
    tensors: dict[str, Identity],
    location: Location,
    reader: Reader,
    preparation: dict[str, Any],
    files: dict[str, Path],
    expected: dict[str, Path],
    rule: str,
    limits: judgement.Limits,
    reference: Reference | None,
) -> Verdict:
    batches = samples.for_graph(graph, files, preparation, rule, "validate")
    opened = read(package)
    simulator, inputs = Simulator(opened), [batch.inputs for batch in batches]
    computing: AbstractContextManager[Iterable[dict[str, samples.Array]]]
    shapes, against = opened.program.outputs, ""
    taken = {each.name: each.shape for each in opened.program.host.inputs}
    prepared = for_inputs(preparation, taken, rule)
    if expected:
        against, first = "validate.expected", next(iter(taken.values()))
        shapes, images = pooling.shapes(shapes, first, prepared), first[0] if preparation else 1
        computing = nullcontext(saved_outputs.for_batches(batches, expected, shapes, images))
    elif reference:
        evaluate, against = reference.function(
            location, reference.content, reference.sizes, list(shapes), reference.context
        )
        computing = nullcontext(map(evaluate, inputs))
    else:
        computing = background.evaluating(graph, reader(tensors, location, progress), inputs)
    with computing as right:
        results = []
        progress(0, 2 * len(batches), "simulating")
        try:
            for outputs in simulator.run(inputs):
                results.append(outputs)
                progress(len(results), 2 * len(batches), "simulating")
        except Overflow as error:
            labels = batches[len(results)].labels
            return Verdict(False, f"On {', '.join(labels)}, {error}", {"worst": labels[0]})
        found: list[agreement.Agreement] = []
        for done, (batch, outputs, wanted) in enumerate(zip(batches, results, right, strict=True)):
            outputs = agreement.delivered(outputs, batch, prepared)
            if expected:  # It has nothing for the copies, even of an output with several rows for each image.
                outputs = {name: outputs[name][: len(array)] for name, array in wanted.items()}
            else:
                wanted = agreement.delivered(wanted, batch, prepared)
            found += agreement.compare(batch.labels, outputs, wanted, batch.mask)
            progress(len(batches) + done + 1, 2 * len(batches), "comparing")
    passed, summary, details = judgement.judge(found, limits)
    figure("cosine", round(details["lowest_cosine"], 6))  # Further digits depend on BLAS.
    if "agreement" in details:
        figure("agreement", details["agreement"])
    on_noise = bool(location and batches[0].inputs and samples.are_seeded(files, preparation))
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
