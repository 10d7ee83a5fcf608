import numpy as np
import pytest
from compiling import compiled, reader

from ipubuild.models.architectures import mlp
from ipubuild.models.inputs import seeds
from ipubuild.models.reference.diagnosis import Diagnosis
from ipubuild.sim.device import Device

GRAPH = mlp.graph(tokens=40, width=64, hidden=96, layers=3)


@pytest.mark.parametrize(
    ("blob", "at", "operator"), [("block.1", 0, "block.down"), ("block.2", -64, "block.up")]
)
def test_one_damaged_weight_row_is_traced_to_its_operator_and_iteration(blob, at, operator):
    package = compiled(GRAPH, 8, diagnostic=True).package
    package.weights[blob] = damaged = package.weights[blob].copy()
    damaged.view("<f2")[at : at + 16] = np.float16(3)
    inputs = seeds.inputs(GRAPH, 0)
    *sound, last = Diagnosis(Device(package).trace(inputs), {}).run(GRAPH, reader(GRAPH), inputs)
    assert (last.operator, last.iteration) == (operator, int(blob[-1]))
    assert "elements are wrong" in last.fault
    assert max(finding.error for finding in sound) < 0.1
