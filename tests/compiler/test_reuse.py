"""What another plan may reuse: the weight blobs, and the times of phases that did not change."""

import numpy as np
import pytest
from attrs import evolve
from compiling import planned

from ipubuild.core import codec
from ipubuild.ipu.compiler.backend.phases import Bookings, Times
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.backend.schedule import schedule
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.models.architectures import mlp, siglip

SIZES = {"image_size": 28, "patch_size": 14, "hidden_size": 144, "intermediate_size": 200}
SIZES |= {"num_attention_heads": 2, "num_hidden_layers": 2}


def with_grid(grid):
    return {"plans": {"block.up": {"grid": grid}}}


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_weights_follow_no_tile_count_or_batch(precision):
    first, *others = (
        planned(siglip.graph(batch, **SIZES), tiles, precision).weights
        for batch, tiles in [(1, 16), (1, 61), (2, 16), (3, 200)]
    )
    assert first == others[0]
    for other in others:
        assert other | {"folded": None} == first | {"folded": None}


def test_weights_follow_no_grid():
    graph = mlp.graph(tokens=32, width=72, hidden=136, layers=2)
    first, *others = (planned(graph, recipe=with_grid(grid)) for grid in ([2, 4, 1], [1, 2, 4], [8, 1, 1]))
    for other in others:
        assert other.mid != first.mid and other.weights == first.weights


def expanded(grid):
    graph = mlp.graph(tokens=32, width=64, hidden=128, layers=2)
    return expand(planned(graph, recipe=with_grid(grid)).mid).low


def scheduled(grid, bookings):
    low = expanded(grid)
    return codec.encode(schedule(low, place(low, 1), bookings))


def test_remembered_times_are_used_and_change_no_byte():
    scheduled([2, 4, 1], first := Bookings())
    second = Bookings(codec.decode(codec.encode(first.used, Times), Times))
    assert scheduled([1, 2, 4], second) == scheduled([1, 2, 4], Bookings())
    reused = [key for key, times in second.used.items() if times is second.earlier.get(key)]
    assert 0 < len(reused) < len(second.used)


@pytest.mark.parametrize("column", ["sender", "audience", "receivers", "words"])
def test_times_are_booked_again_when_a_lane_or_a_length_changes(column):
    low = expanded([2, 4, 1])
    copy = next(step for block in low.blocks for step in block.steps if hasattr(step, "copies")).copies[0]
    values = getattr(copy, column)
    other = evolve(copy, **{column: values + 1 if column == "words" else values[::-1]})
    bookings, unpaired = Bookings(), [np.zeros(len(copy.words), bool)]
    for each in copy, evolve(copy, source_offset=copy.source_offset + 8), other:
        bookings.times([each], unpaired, low.tiles)
    assert len(bookings.used) == 2


def test_a_large_weight_is_packed_apart_from_all_that_follows_the_batch():
    def large_sets(batch):
        builder = GraphBuilder()

        def parameter(name, *shape):
            return builder.parameter(name, shape, Tensor(name, shape))

        token = builder.broadcast("tokens", parameter("token", 1, 1, 512), (batch, 1, 512))
        x = builder.add(
            "start",
            builder.add("placed", token, parameter("position", 512)),
            builder.input("x", (batch, 1, 512)),
        )
        x = builder.gemm("up", x, parameter("plain", 1024, 512))
        x = builder.gemm("down", x, builder.multiply("halved", parameter("scaled", 512, 1024), 0.5))
        sets = planned(builder.finish(x), 16).weights.values()
        return [each for each in sets if {"plain", "scaled"} & {tensor.name for tensor in each.tensors()}]

    assert large_sets(1) == large_sets(2)
    assert [len(each.homes) for each in large_sets(1)] == [1, 1]
