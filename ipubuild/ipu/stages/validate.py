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
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.reference import agreement, background
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.sandbox import Overflow
from ipubuild.ipu.sim.simulate import Simulator

_NOISE = (
    "These real weights were judged on seeded noise, which says little. Name real inputs in validate.inputs."
)


@frozen
class Reference:
    """A model's own evaluator, for one that was imported. `function` takes its location and the rest.

    It gives the evaluator, and what the verdict should say of that.
    """

    function: Callable[..., tuple[Callable[[dict[str, samples.Array]], dict[str, samples.Array]], str]]
    content: str
    sizes: dict[str, int]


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
    limits: agreement.Limits,
    reference: Reference | None,
) -> Verdict:
    batches = samples.for_graph(graph, files, preparation, rule, "validate")
    opened = read(package)
    simulator, inputs = Simulator(opened), [batch.inputs for batch in batches]
    computing: AbstractContextManager[Iterable[dict[str, samples.Array]]]
    shapes, against = opened.program.outputs, ""
    if expected:
        against = "validate.expected"
        images = opened.program.host.inputs[0].shape[0] if preparation else 1
        computing = nullcontext(saved_outputs.for_batches(batches, expected, shapes, images))
    elif reference:
        evaluate, against = reference.function(location, reference.content, reference.sizes, list(shapes))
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
            return Verdict(False, f"On {', '.join(batches[len(results)].labels)}, {error}")
        found: list[agreement.Agreement] = []
        for done, (batch, outputs, wanted) in enumerate(zip(batches, results, right, strict=True)):
            # The copies that fill the last batch of images or texts have no expected outputs.
            if expected:
                outputs = {name: outputs[name][: len(array)] for name, array in wanted.items()}
            found += agreement.compare(batch.labels, outputs, wanted)
            progress(len(batches) + done + 1, 2 * len(batches), "comparing")
    passed, summary, details = agreement.judge(found, limits)
    figure("cosine", round(details["lowest_cosine"], 6))  # Further digits depend on BLAS.
    on_noise = bool(location and batches[0].inputs and samples.are_seeded(files, preparation))
    first, *more = summary.split("\n")
    summary = "\n".join([first + f", against {against}" * bool(against), *more, *[_NOISE] * on_noise])
    return Verdict(passed, summary, details | {"on_noise": on_noise})
