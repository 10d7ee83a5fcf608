"""Evaluating inputs side by side gives what evaluating each alone does."""

from collections import Counter

import numpy as np
import pytest
from compiling import reader

from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.models.reference import fp32, parallel

GRAPH = mlp.graph(tokens=4, width=8, hidden=16, layers=3)
WEIGHT_BYTES = 4 * 3 * 2 * 8 * 16
INPUTS = [seeds.inputs(GRAPH, seed) for seed in range(5)]


def test_outputs_come_in_the_order_of_the_inputs():
    with parallel.evaluating(GRAPH, reader(GRAPH), INPUTS) as outputs:
        for inputs, found in zip(INPUTS, outputs, strict=True):
            wanted = fp32.evaluate(GRAPH, reader(GRAPH), inputs)
            np.testing.assert_allclose(found["block.0"], wanted["block.0"], atol=1e-6)


@pytest.mark.parametrize("memory, reads", [(8 * WEIGHT_BYTES, 1), (8 * WEIGHT_BYTES - 1, len(INPUTS))])
def test_weights_are_kept_only_if_there_is_room(monkeypatch, memory, reads):
    monkeypatch.setattr(parallel, "memory", lambda: memory)
    counts, read = Counter(), reader(GRAPH)
    with parallel.evaluating(GRAPH, lambda each: counts.update([each]) or read(each), INPUTS) as outputs:
        list(outputs)
    assert set(counts.values()) == {reads}
