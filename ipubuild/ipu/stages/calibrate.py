"""Measures FP8 means and scales. They depend on BLAS, so builds read them only from saved files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress, warn
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.models import means, means_file
from ipubuild.ipu.models.checkpoints.weights import Identity, Location, Reader, digest_of
from ipubuild.ipu.models.inputs import samples
from ipubuild.ipu.models.reference import calibration, centres
from ipubuild.ipu.stages.centre import on_means


@frozen
class Calibration:
    """`changes` has what centring does to the error, for every value that it was tried on."""

    inputs: tuple[str, ...]
    weights: str
    scales: dict[str, int]
    errors: dict[str, float]
    means: dict[str, list[str]]
    changes: dict[str, float]


def calibrate(
    graph: Graph,
    tensors: dict[str, Identity],
    location: Location,
    reader: Reader,
    preparation: dict[str, Any],
    files: dict[str, Path],
    rule: str,
) -> Calibration:
    batches = samples.for_graph(graph, files, preparation, rule, "calibrate")
    is_seeded = samples.are_seeded(files, preparation)
    if location and is_seeded:
        warn("these real weights were calibrated on seeded noise. Name real inputs in calibrate.inputs.")

    def counted(task: str) -> Iterator[samples.Batch]:
        for done, batch in enumerate(batches):
            progress(done, len(batches), f"batches for {task}")
            yield batch

    read = reader(tensors, location, progress)
    rows = graph.given()[0].shape[0] if preparation else 1
    tried = centres.measure(graph, read, ((each.inputs, len(each.labels)) for each in counted("means")), rows)
    kept = {name: each.means for name, each in tried.items() if each.is_worthwhile}
    centred = on_means(graph, kept)
    inputs = (batch.inputs for batch in counted("scales"))
    measured = calibration.measure(centred.graph, means.reader(centred.means, read), inputs)
    scales = {site: calibration.choose(errors) for site, errors in measured.items()}
    errors = {site: float(measured[site][calibration.SCALES.index(scale)]) for site, scale in scales.items()}
    named = tuple(sorted(files)) or ("seeded" if is_seeded else "built-in sentences",)
    changes = {name: each.change for name, each in tried.items()}
    return Calibration(named, digest_of(tensors), scales, errors, means_file.as_text(kept), changes)
