"""The totals from shapes: their values, that no plan takes less, and what follows from them."""

import random

import numpy as np
import pytest
from compiling import planned
from random_graphs import random_graph

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.compiler.backend.constraints import constraints_of
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.ipu.compiler.feasibility import Settings, require_room
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.totals import Totals, totals
from ipubuild.ipu.models.architectures import mlp


@pytest.mark.parametrize(("precision", "size"), [("fp16", 2), ("fp8", 1)])
def test_every_layer_s_weights_count_and_one_layer_s_activations(precision, size):
    weights = dict.fromkeys(["block.up.weight", "block.down.weight"], 5 * 32 * 96 * size)
    graph = mlp.graph(tokens=10, width=32, hidden=96, layers=5)
    assert totals(graph, precision) == Totals(weights, {"block.up": 10 * 96 * 2}, {})


def test_only_the_weights_of_products_that_may_run_in_fp8_take_one_byte():
    b = GraphBuilder()
    x = b.gemm("first", b.input("x", (4, 32)), b.parameter("kept", (32, 32)), fp16=True)
    x = b.matmul("second", x, b.transpose("turned", b.parameter("w", (16, 32)), (1, 0)))
    graph = b.finish(b.add("sum", x, b.parameter("bias", (16,))))
    assert totals(graph, "fp8").weights == {"kept": 2048, "turned": 512, "bias": 32}


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_stays_on_the_host_unless_a_product_reads_it_too(is_tied):
    b = GraphBuilder()
    x = b.embedding("found", table := b.parameter("table", (1000, 16)), b.input("ids", (4,), integer=True))
    least = totals(b.finish(b.gemm("logits", x, table) if is_tied else x), "fp16")
    assert (least.weight_bytes, least.tables) == (32_000 * is_tied, {"table": 32_000})


@pytest.mark.parametrize(
    ("weight", "numbers"),
    [
        (lambda b: b.slice("part", b.parameter("w", (6400, 64)), 0, 0, 64), 64 * 64),
        (lambda b: b.add("merged", b.parameter("w", (64, 64)), b.parameter("v", (64, 64))), 64 * 64),
        (lambda b: b.gemm("low_rank", b.parameter("w", (64, 2)), b.parameter("v", (64, 2))), 2 * 64 * 2),
        (lambda b: b.broadcast("wide", b.parameter("w", (1, 64)), (64, 64)), 64),
    ],
)
def test_weights_count_where_they_are_smallest_whether_folded_or_not(weight, numbers):
    b = GraphBuilder()
    assert totals(b.finish(b.gemm("y", b.input("x", (4, 64)), weight(b))), "fp16").weight_bytes == 2 * numbers


def test_a_weight_that_is_read_in_two_forms_counts_once():
    b = GraphBuilder()
    x = b.gemm("there", b.input("x", (4, 64)), w := b.parameter("w", (32, 64)))
    assert totals(b.finish(b.gemm("back", x, b.transpose("t", w, (1, 0)))), "fp16").weight_bytes == 4096


def test_scores_views_and_fused_chains_take_no_memory():
    b = GraphBuilder()
    x = b.input("x", (1, 4096, 16))
    k = b.transpose("back", b.transpose("turned", b.gelu("g", b.add("a", x, 1.0)), (0, 2, 1)), (0, 2, 1))
    graph = b.finish(b.attention("mixed", x, k, k, heads=2))
    assert totals(graph, "fp16").activations == {"x": 4096 * 16 * 2}


def test_a_residual_exists_beside_the_widest_result():
    b = GraphBuilder()
    x = b.input("x", (8, 16))
    up = b.gelu("gelu", b.gemm("up", x, b.parameter("u", (64, 16))))
    graph = b.finish(b.add("sum", b.gemm("down", up, b.parameter("d", (16, 64))), x))
    assert totals(graph, "fp16").activations == {"x": 256, "up": 1024}


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_no_plan_of_a_random_graph_takes_less(precision):
    for seed in range(60):
        graph = random_graph(random.Random(seed))
        low = expand(planned(graph, 1, precision).mid).low
        lives = constraints_of(low).lives
        held = np.zeros(max(last for _, last in lives.values()) + 1, int)
        for name, (first, last) in lives.items():
            held[first : last + 1] += low.buffers[name].size
        weights = sum(buffer.size for buffer in low.buffers.values() if buffer.role == "parameter")
        least = totals(graph, precision)
        assert least.weight_bytes <= weights, seed
        assert least.activation_bytes <= held.max() - weights, seed


def test_weights_are_refused_from_the_first_byte_too_many():
    def graph(numbers):
        b = GraphBuilder()
        return b.finish(b.gemm("y", b.input("x", (1, 1)), b.parameter("w", (numbers, 1))))

    with pytest.raises(
        NoRoom, match=f"at least {TENSOR_BYTES + 2:,} B, and its tiles have {TENSOR_BYTES:,} B"
    ):
        require_room(graph(TENSOR_BYTES // 2 + 1), Settings("fp16", 1))
    with pytest.raises(NoRoom, match="and the activations"):
        require_room(graph(TENSOR_BYTES // 2), Settings("fp16", 1))


@pytest.mark.parametrize(
    ("tokens", "layers", "precision", "tiles", "expected"),
    [
        (4, 1, "fp16", 30, 'Try more tiles or precision = "fp8".'),
        (4, 1, "fp16", 8, "Try more tiles."),
        (4, 50, "fp16", 1472, 'Try precision = "fp8".'),
        (4, 50, "fp16", 8, 'Try more tiles with precision = "fp8".'),
        (90_000, 75, "fp16", 1472, "one chip, even in FP8 on all 1,472 tiles, with fewer tokens."),
        (4, 99, "fp8", 8, "even in FP8 it needs 981,725,184 B, and all 1,472 tiles have 815,770,624 B."),
        (10_000, 1, "fp16", 100, "Try more tiles or fewer tokens."),
        (200_000, 1, "fp16", 1472, "Try fewer tokens."),
        (200_000, 50, "fp16", 1472, 'Try precision = "fp8" with fewer tokens.'),
    ],
)
def test_a_refusal_names_the_least_changes_that_leave_room(tokens, layers, precision, tiles, expected):
    graph = mlp.graph(tokens=tokens, width=1152, hidden=4304, layers=layers)
    with pytest.raises(NoRoom) as refusal:
        require_room(graph, Settings(precision, tiles, "fewer tokens"))
    assert str(refusal.value).endswith(expected)
