"""Whatever compiles gives numpy's answer on the simulator."""

import itertools
from random import Random

import numpy as np
import pytest
from compiling import compiled, planned
from random_graphs import random_graph, random_recipe

from ipubuild.ipu.compiler.capacity import NoRoom
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.mid.ir import Probe
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.package.program import Phase
from ipubuild.ipu.package.receives import sends
from ipubuild.ipu.sim.device import Device

GRAPHS = 80
PUBLIC = """
    add subtract multiply divide maximum minimum power select relu silu sigmoid tanh exp log erf
    sqrt reciprocal gelu softmax layernorm rmsnorm sum mean max gemm matmul attention conv max_pool
    average_pool embedding pad slice reshape broadcast transpose concat
"""


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph_in_fp16(seed):
    random = Random(seed)
    graph, tiles = random_graph(random), random.choice([1, 2, 3, 7, 12, 31])
    assert compiled(graph, 2 if seed == 75 else tiles).error() < 0.005  # Its FP32 outgrows its one tile.


def test_those_graphs_compute_every_operator_of_the_public_api_on_the_device():
    found = set()
    for graph in (random_graph(Random(seed)) for seed in range(GRAPHS)):
        live = set(graph.results().values())
        live |= {
            name
            for node in graph.nodes
            for each in getattr(node, "carried", ())
            for name in (each.initial, each.yielded)
        }
        for node in reversed(list(graph.operations())):
            live |= {*node.operands} if node.name in live else set()
        probed = planned(graph, diagnostic=True).mid.steps
        on_device = {step.site for step in probed if isinstance(step, Probe)}
        found |= {node.op for node in graph.operations() if node.name in live & on_device}
    assert found >= set(PUBLIC.split())


@pytest.mark.parametrize("first", range(100, 160, 10))
def test_random_recipes_give_a_clear_error_or_the_right_answer(first):
    answered = 0
    for random in map(Random, range(first, first + 10)):
        graph, tiles = random_graph(random), random.choice([4, 9, 16])
        precision, most = random.choice([("fp16", 0.005), ("fp8", 0.14)])
        try:
            recipe = random_recipe(random, graph, tiles, precision)
        except RecipeError as error:
            assert str(error).startswith(("plans[", "owners[", "packing[", "reduction_groups"))
            continue
        assert compiled(graph, tiles, precision, recipe).error() < most, recipe
        answered += 1
    assert answered >= 3


def attention(queries, keys, width, heads):
    builder = GraphBuilder()
    q, k, v = (builder.input(name, (2, queries if name == "q" else keys, width)) for name in "qkv")
    return builder.finish(builder.attention("attend", q, k, v, heads=heads))


@pytest.mark.parametrize(("block", "precision"), list(itertools.product([0, 16], ["fp16", "fp8"])))
def test_attention_keeps_its_statistics_in_typed_results(block, precision):
    formats = {f"attend/{part}": {"precision": precision} for part in ("qk", "pv")}
    recipe = {"plans": {"attend": {"key_block": block}, **formats}}
    result = compiled(attention(19, 45, 72, 3), 12, precision, recipe)
    statistics = [value for name, value in result.planned.mid.values.items() if "/statistics" in name]
    assert len(statistics) == (3 if block else 1)
    assert {(value.precision, value.layout.shape[2]) for value in statistics} == {("fp32", 2)}
    assert result.cosine() >= (0.9999 if precision == "fp16" else 0.99)


def test_weights_stay_resident_from_one_input_to_the_next():
    device = Device(compiled(mlp.graph(tokens=9, width=40, hidden=72, layers=3)).package)
    x = np.linspace(-1, 1, 360).reshape(1, 9, 40)
    first, other, again = (device.run({"x": given})["block.0"] for given in (x, -x, x))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_repeat_is_never_unrolled():
    few, many = (compiled(mlp.graph(tokens=9, width=40, hidden=72, layers=count)) for count in (2, 20))
    assert [step.site for step in few.package.program.steps[1:-1]] == [
        step.site for step in many.package.program.steps[1:-1]
    ]
    assert len(many.package.weights) == 20


@pytest.mark.parametrize(("tokens", "paired"), [(6, False), (128, True)])
def test_a_multicast_to_whole_pairs_is_paired_from_128_words(tokens, paired):
    recipe = {"plans": {"block.up": {"grid": [2, 4, 1], "paired": "left"}, "block.down": {"grid": [1, 1, 8]}}}
    result = compiled(mlp.graph(tokens=tokens, width=64, hidden=128, layers=1), 8, recipe=recipe)
    tables = [sends(step) for step in result.package.program.steps if isinstance(step, Phase)]
    words = np.concatenate([each.words[each.paired] for each in tables])
    assert bool(len(words)) == paired
    assert words.min(initial=128) >= 128
    assert result.cosine() >= 0.9999


@pytest.mark.parametrize(
    ("sizes", "stage"),
    [
        ({"tokens": 4, "width": 512, "hidden": 512, "layers": 9}, planned),
        ({"tokens": 800, "width": 32, "hidden": 640, "layers": 1}, compiled),
    ],
)
def test_what_cannot_fit_names_operation_tile_and_bytes(sizes, stage):
    with pytest.raises(NoRoom, match=r"(?s)block\.\S+ does not fit: tile \d needs [\d,]+ B and has "):
        stage(mlp.graph(**sizes), 2)


def test_a_product_in_passes_fits_where_it_otherwise_cannot():
    builder = GraphBuilder()
    x = builder.broadcast("wide", builder.input("x", (1, 512)), (500, 512))
    graph = builder.finish(builder.gemm("product", x, builder.parameter("weight", (64, 512))))
    with pytest.raises(NoRoom):
        compiled(graph, 1)
    assert compiled(graph, 1, recipe={"plans": {"product": {"passes": 2}}}).cosine() >= 0.9999


@pytest.mark.parametrize(
    ("start", "stop", "offered"), [(0, 33, True), (2, 32, True), (1, 33, False), (0, 31, False)]
)
def test_a_cast_moves_ahead_only_of_copies_that_keep_to_halfwords(start, stop, offered):
    builder = GraphBuilder()
    x = builder.slice("part", builder.input("x", (9, 33)), 1, start, stop)
    graph = builder.finish(builder.gemm("product", x, builder.parameter("weight", (40, stop - start))))
    result = compiled(graph, 4, "fp8", {"cast_before_copies": ["product:left/cast"]}, drop_stale=True)
    assert (("cast_before_copies", "product:left/cast") in result.planned.decisions) == offered
    assert result.cosine() >= 0.99
