"""A centred graph computes what the graph did, and the device does no more than subtract after a GELU."""

from collections import Counter

import numpy as np
import pytest
from checkpoints import SIZES
from compiling import packaged, planned, reader, relative_error

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.compiler import folding, weights
from ipubuild.ipu.compiler.graph import centring
from ipubuild.ipu.compiler.graph.biases import centrable
from ipubuild.ipu.compiler.graph.dump import dump
from ipubuild.ipu.compiler.mid.ir import Compute
from ipubuild.ipu.models import means
from ipubuild.ipu.models.architectures import siglip, vit
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.stages.centre import on_means

TOWER = siglip.graph(**SIZES)
WIDTH = 16


def at_random(graph):
    """The graph centred everywhere on vectors that are no mean at all, and what reads its tensors."""
    random = np.random.default_rng(0)
    vectors = {
        name: [means.encode(random.normal(0, 0.3, each.width)) for _ in range(each.count)]
        for name, each in centrable(graph).items()
    }
    centred = on_means(graph, vectors)
    return centred.graph, means.reader(centred.means, reader(graph))


def dense(b, name, x, columns=WIDTH, **options):
    product = b.matmul(name, x, b.parameter(f"{name}.w", (x.shape[-1], columns)), **options)
    return b.add(f"{name}.add", b.parameter(f"{name}.b", (columns,)), product)


def block(body):
    """`body` takes the builder and a layernorm's result, which is named `norm`."""
    b = GraphBuilder()
    vectors = b.parameter("gain", (WIDTH,)), b.parameter("bias", (WIDTH,))
    return b.finish(*body(b, b.layernorm("norm", b.input("x", (2, 5, WIDTH)), *vectors)))


def post_norm(b, x):
    return [b.add("residual", dense(b, "down", b.relu("relu", dense(b, "up", x, 24))), x)]


def attention(b, x, **options):
    q, k, v = (dense(b, name, x) for name in "qkv")
    return [dense(b, "out", b.attention("mixed", q, k, v, heads=2, **options))]


def sliced(b, x, keys, values, **options):
    qkv = dense(b, "qkv", x, 3 * WIDTH)
    q, k, v = (b.slice(name, qkv, -1, *at) for name, at in zip("qkv", ((0, 16), keys, values), strict=True))
    return [dense(b, "out", b.attention("mixed", q, k, v, heads=2, **options))]


def looped(b, x):
    return [
        dense(b, "outside", x),
        *b.repeat("loop", 2, [b.input("y", x.shape)], lambda y: [b.add("z", x, y)]),
    ]


def shared_bias(b, x):
    first = dense(b, "first", b.relu("relu", b.input("y", x.shape)), fp16=True)
    return [dense(b, "second", x), b.add("residual", first, x), b.tanh("also", first)]


BLOCKS = {
    "post-norm": (post_norm, {"norm", "relu"}),
    "three projections": (attention, {"norm", "mixed"}),
    "causal": (lambda b, x: attention(b, x, causal=True), {"norm", "mixed"}),
    "a query may see no key": (lambda b, x: attention(b, x, padding=b.input("p", (2, 5))), {"norm"}),
    "v in the middle": (lambda b, x: sliced(b, x, (32, 48), (16, 32)), {"norm", "mixed"}),
    "v overlaps k": (lambda b, x: sliced(b, x, (24, 40), (32, 48)), {"norm"}),
    "shared heads": (lambda b, x: sliced(b, x, (16, 24), (24, 32), kv_heads=1), {"norm"}),
    "two products in a row": (lambda b, x: [dense(b, "b", dense(b, "a", x))], {"norm", "a.add"}),
    "an FP16 reader too": (lambda b, x: [dense(b, "a", x), dense(b, "b", x, fp16=True)], {"norm"}),
    "only FP16": (lambda b, x: [dense(b, "a", x, fp16=True)], set()),
    "no bias": (lambda b, x: [b.gemm("a", x, b.parameter("w", (8, WIDTH)))], set()),
    "an output": (lambda b, x: [dense(b, "a", x), x], set()),
    "another reader": (lambda b, x: [dense(b, "a", x), b.tanh("tanh", x)], set()),
    "read in a loop": (looped, set()),
    "the residual's bias has another reader": (shared_bias, set()),
    "a pass of its own": (lambda b, x: [dense(b, "a", b.softmax("softmax", x))], set()),
}
ENCODER = {f"encoder.{name}" for name in ("norm1", "attention", "norm2", "gelu")}
CASES = {name: (block(body), values) for name, (body, values) in BLOCKS.items()} | {
    "siglip": (TOWER, ENCODER),
    "no qkv bias": (vit.graph(**SIZES, qkv_bias=False), {"encoder.norm2", "encoder.gelu"}),
}


@pytest.mark.parametrize(("graph", "values"), CASES.values(), ids=CASES)
def test_operands_move_and_results_do_not(graph, values):
    assert centrable(graph).keys() == values

    def evaluated(graph, read):
        operands = {}

        def multiply(site, left, right):
            operands[site] = left
            return left @ right

        return fp32.evaluate(graph, read, inputs, multiply), operands

    inputs, (centred, read) = seeds.inputs(graph, 0), at_random(graph)
    (wanted, before), (got, after) = evaluated(graph, reader(graph)), evaluated(centred, read)
    assert max(relative_error(got[name], wanted[name]) for name in wanted) < 1e-5
    moved = {site for site in before if relative_error(after[site], before[site]) > 1e-3}
    assert moved == {product for each in centrable(graph).values() for product in each.products}
    assert centring.uncentred(centred) == graph


def test_a_searchs_context_is_the_graph_as_it_was_written():
    assert dump(at_random(TOWER)[0]) == dump(TOWER)


def test_a_recipe_names_the_same_operators_with_and_without_centring():
    def outline(graph):
        recipe = {"plans": {"encoder.gelu": {"grid": [3, 1]}}}
        plan = planned(graph, 8, "fp8", recipe | {"owners": {"operators": {"encoder.gelu": {"rotation": 4}}}})
        *_, result = (each for each in plan.mid.values.values() if each.operation == "encoder.gelu")
        return result.owners, {path for path in plan.decisions if "grid" in path}

    assert outline(at_random(TOWER)[0]) == outline(TOWER)


def test_the_device_makes_no_more_calls():
    def calls(graph):
        mid = planned(graph, 8, "fp8").mid
        return sum(isinstance(step, Compute) for step in mid.steps)

    assert calls(at_random(TOWER)[0]) == calls(TOWER)


@pytest.mark.parametrize(
    "recipe", [{}, {"copies": {"head.query:left": "Automatic"}}], ids=["folded", "on the device"]
)
def test_the_simulator_agrees_with_the_original_graph_and_weights_are_held_once(recipe):
    centred, read = at_random(TOWER)
    plan = planned(centred, 8, "fp8", recipe)
    assert ("head.query:left" in plan.mid.values) == bool(recipe)
    matrices = [home for home in plan.weights["encoder.0"].homes if home.shape[0] > 1]
    assert [home.precision for home in matrices] == ["fp8"] * 4
    inputs = seeds.inputs(TOWER, 0)
    got = Device(packaged(plan.mid, plan.weights, read)[1]).run(inputs)["embedding"]
    assert relative_error(got, fp32.evaluate(TOWER, reader(TOWER), inputs)["embedding"]) < 0.08


def test_packing_a_layer_reads_each_tensor_once():
    (centred, read), reads = at_random(TOWER), []
    layer = planned(centred, 8, "fp8").weights["encoder.1"]
    weights.pack(layer, lambda tensor: reads.append(tensor) or read(tensor), folding.value)
    assert max(Counter(layer.tensors()).values()) > 1
    assert max(Counter(reads).values()) == 1


def test_a_row_times_a_matrix_is_summed_in_float64_however_the_matrix_is_stored():
    random = np.random.default_rng(0)
    row, matrix = random.normal(size=(1, 700)).astype("f4"), random.normal(size=(700, 200)).astype("f2")
    product = folding.multiply("", row, matrix)
    assert np.abs(product - row.astype(float) @ matrix.astype(float)).max() < 1e-12
    assert np.array_equal(product, folding.multiply("", row, np.asfortranarray(matrix)))
