import numpy as np
import pytest
from compiling import compiled, reader

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.models.reference.diagnosis import Diagnosis
from ipubuild.ipu.sim.device import Device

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


def diagnosed(graph, **inputs):
    trace = Device(compiled(graph, 2, diagnostic=True).package).trace(inputs)
    return Diagnosis(trace, {}).run(graph, reader(graph), inputs)


def test_masks_past_fp16s_range_and_a_tiny_floor_are_no_fault():
    b = GraphBuilder()
    x, seen = b.input("x", (1, 4, 16)), b.constant("seen", [1.0, 1, 1, 0])
    hidden = b.multiply("hidden", b.subtract("unseen", b.input("one", (4,)), seen), -1e9)
    turned = b.transpose("turned", b.input("mask", (4, 4)), (1, 0))
    mixed = b.attention("b", b.attention("a", x, x, x, heads=1, mask=hidden), x, x, heads=1, mask=turned)
    graph = b.finish(b.divide("mean", mixed, b.maximum("floor", b.input("count", (1, 4, 1)), 1e-9)))
    mask = np.tri(4, k=-1) * -1e9
    findings = diagnosed(graph, x=np.zeros(x.shape), one=np.ones(4), count=np.zeros((1, 4, 1)), mask=mask)
    assert (findings[-1].operator, findings[-1].fault) == ("mean", None)


def test_a_product_that_became_zero_is_suspected():
    b = GraphBuilder()
    x = b.input("x", (16, 16))
    square = b.matmul("square", x, x)
    last = diagnosed(b.finish(b.divide("ratio", square, square)), x=np.full(x.shape, 1e-5))[-1]
    assert last.operator == "ratio"
    assert "FP16 may have made one of them zero" in last.fault
