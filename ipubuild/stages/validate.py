"""Judges a package: runs it on the simulator, and compares the results with the graph's in FP32."""

from pathlib import Path
from typing import Any

from ipubuild.compiler.graph.ir import Graph
from ipubuild.engine.declare.results import Verdict, progress
from ipubuild.models.checkpoints.weights import Identity, Location, reader
from ipubuild.models.inputs import samples
from ipubuild.models.reference import agreement, fp32
from ipubuild.package.read import read
from ipubuild.sim.simulate import simulate


def validate(
    package: Path,
    graph: Graph,
    tensors: dict[str, Identity],
    location: Location,
    preparation: dict[str, Any],
    files: dict[str, Path],
    rule: str,
    min_cosine: float,
    max_error: float | None,
) -> Verdict:
    # These seeds are not calibration's, so that scales are judged on inputs that they have not seen.
    batches = samples.for_graph(graph, files, preparation, rule, first_seed=1000)
    weights = reader(tensors, location, progress)
    results = []
    progress(0, 2 * len(batches), "simulating")
    for outputs in simulate(read(package), [batch.inputs for batch in batches]):
        results.append(outputs)
        progress(len(results), 2 * len(batches), "simulating")
    found: list[agreement.Agreement] = []
    for done, (batch, outputs) in enumerate(zip(batches, results, strict=True)):
        expected = fp32.evaluate(graph, weights, batch.inputs)
        found += agreement.compare(batch.labels, outputs, expected)
        progress(len(batches) + done + 1, 2 * len(batches), "evaluating in FP32")
    return Verdict(*agreement.judge(found, min_cosine, max_error))
