"""The right outputs for a model's validation inputs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from attrs import frozen

from ipubuild.core.declare.results import progress
from ipubuild.ipu.models.inputs.samples import Array, Batch

Outputs = dict[str, Array]


@frozen
class Reference:
    """`whose` is what a verdict should say of the evaluator, unless that is ipubuild's own."""

    runs: list[Outputs]
    whose: str = ""

    @classmethod
    def collected(cls, outputs: Iterable[Outputs], count: int, whose: str = "") -> "Reference":
        runs: list[Outputs] = []
        progress(0, count, "batches")
        for each in outputs:
            runs.append(each)
            progress(len(runs), count, "batches")
        return cls(runs, whose)

    def grouped(self, batches: Sequence[Batch]) -> Iterator[Outputs]:
        """Joins runs of one image or text each into these batches. Copies of the first fill the last."""
        runs = iter(self.runs)
        for batch in batches:
            rows, size = list(islice(runs, len(batch.labels))), len(next(iter(batch.inputs.values())))
            rows += rows[:1] * (size - len(rows))
            yield {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
