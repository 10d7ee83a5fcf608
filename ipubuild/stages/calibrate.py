"""Measures FP8 scales. The result depends on BLAS, so builds read it only from a saved file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.compiler.graph.ir import Graph
from ipubuild.engine.declare.results import progress, warn
from ipubuild.models.checkpoints.weights import Identity, Location, Reader, digest_of
from ipubuild.models.inputs import samples
from ipubuild.models.reference import calibration


@frozen
class Calibration:
    inputs: tuple[str, ...]
    weights: str
    scales: dict[str, int]
    errors: dict[str, float]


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

    def inputs() -> Iterator[dict[str, samples.Array]]:
        for done, batch in enumerate(batches):
            progress(done, len(batches), "batches")
            yield batch.inputs

    measured = calibration.measure(graph, reader(tensors, location, progress), inputs())
    scales = {site: calibration.choose(errors) for site, errors in measured.items()}
    errors = {site: float(measured[site][calibration.SCALES.index(scale)]) for site, scale in scales.items()}
    named = tuple(sorted(files)) or ("seeded" if is_seeded else "built-in sentences",)
    return Calibration(named, digest_of(tensors), scales, errors)
