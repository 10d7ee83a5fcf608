"""Symbolic copy geometry against byte-by-byte enumeration, its cache, and the launches of local copies."""

from random import Random

import numpy as np
import pytest
from attrs import evolve
from compiling import compiled, planned

from ipubuild.core import codec
from ipubuild.ipu.compiler.geometry import Spans, pair
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.low.ir import Calls
from ipubuild.ipu.compiler.low.launches import launches
from ipubuild.ipu.compiler.mid.ir import Mid, Repeat, Value, Windows, identity
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap, cut
from ipubuild.ipu.models.architectures import mlp

GRAPH = mlp.graph(tokens=33, width=72, hidden=136, layers=2)


def random_layout(random, element):
    rows, columns, stack = random.randint(1, 9), random.randint(1, 70), random.choice([1, 1, 2])
    cuts = cut(rows, random.randint(1, 3)), cut(columns, random.randint(1, 3), 32 // element)
    return Layout(*cuts, stack * random.randint(1, 2), 1, stack, "".join(random.sample("grcx", 4)))


def bytes_of(layout, element):
    """The owner and offset of each (row, byte of that row), by walking every shard."""
    found, shards, width = {}, layout.shards, 32 // element
    for owner in range(layout.owners):
        offset = 0
        for group in range(layout.stack):
            for column in range(shards.column[owner], shards.column[owner] + shards.columns[owner], width):
                for row in range(shards.rows[owner]):
                    for byte in range(32):
                        place = shards.row[owner] + group * layout.rows[-1] + row, column * element + byte
                        found[place] = owner, offset
                        offset += 1
    return found


def moved(spans):
    return [
        ((source, start + row * source_stride + byte), (owner, offset + row * stride + byte))
        for source, owner, start, offset, size, rows, source_stride, stride in zip(
            *(getattr(spans, name).tolist() for name in Spans.__annotations__), strict=True
        )
        for row in range(rows)
        for byte in range(size)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_spans_and_launches_move_exactly_the_bytes_of_a_window(seed):
    random = Random(seed)
    element = random.choice([1, 2, 4])
    layouts = [random_layout(random, element) for _ in range(2)]
    shapes = [(layout.groups * layout.shape[1], layout.shape[2]) for layout in layouts]
    sizes = [random.choice([most, random.randint(1, most)]) for most in map(min, *shapes)]
    corners = [random.randint(0, shape[axis] - sizes[axis]) for shape in shapes for axis in (0, 1)]
    (source_row, source_column, first_row, column), (rows, columns) = corners, sizes
    source, destination = (bytes_of(layout, element) for layout in layouts)
    expected = {
        (
            source[source_row + row, source_column * element + byte],
            destination[first_row + row, column * element + byte],
        )
        for row in range(rows)
        for byte in range(columns * element)
    }
    padding = [
        {at for (_, byte), at in side.items() if byte >= shape[1] * element}
        for side, shape in zip((source, destination), shapes, strict=True)
    ]
    pairing = pair(*layouts, Windows.of((*corners, *sizes)), element)
    found = moved(pairing.spans())
    assert len(found) == len({to for _, to in found}) == pairing.covered.sum()
    assert {*found} >= expected
    assert all(read in padding[0] and written in padding[1] for read, written in {*found} - expected)
    one_tile = pairing.spans().select(pairing.spans().source == pairing.spans().source[0])
    for same_root in (False, True):
        assert sorted(moved(launches(one_tile, same_root))) == sorted(moved(one_tile))


def test_a_transposition_of_blocks_is_sorted_only_between_two_roots():
    row, column = np.divmod(np.arange(164 * 6), 6)
    zeros = 0 * row
    spans = Spans(
        zeros, zeros, 32 * (6 * row + column), 32 * (164 * column + row), zeros + 32, zeros + 1, zeros, zeros
    )
    assert len(launches(spans, same_root=False).size) == 6
    assert len(launches(spans, same_root=True).size) == 164


def test_a_few_long_rows_are_launched_one_by_one():
    def count(rows, size):
        one = np.ones(1, int)
        spans = Spans(*(value * one for value in (0, 0, 0, 0, size, rows, 2 * size, 3 * size)))
        return len(launches(spans, same_root=False).size)

    assert [count(5, 128), count(6, 128), count(4, 128), count(5, 132)] == [5, 1, 1, 1]


def test_a_disjoint_copy_cached_first_does_not_reorder_an_aliased_one():
    source = Value("op", Layout((0, 1), (0, 16 * 48)), OwnerMap(), role="input")
    result = Value("op", source.layout, OwnerMap())
    windows = Windows.of(
        [(0, 16 * (4 * a + b), 0, 16 * (12 * b + a), 1, 16) for a in range(12) for b in range(4)]
    )
    copy = evolve(identity("y", "x", source.layout), windows={"x": windows})
    geometry = GeometryCache()

    def launched(value):
        low = expand(Mid(1, {"x": source, "y": value}, {}, {}, (Repeat((copy,)),)), geometry).low
        return sum(len(step.tile) for step in low.blocks[0].steps if isinstance(step, Calls))

    assert launched(result) == 4
    assert launched(evolve(result, alias="x", shift=-2048)) == 12
    assert (geometry.misses, geometry.hits) == (1, 1)


def test_disabled_cold_and_warm_geometry_give_the_same_bytes():
    disabled, cold = GeometryCache(capacity=0), GeometryCache()
    programs = [compiled(GRAPH, 12, "fp8", geometry=each).package.program for each in (disabled, cold)]
    warm = GeometryCache.restored(cold.saved())
    programs.append(compiled(GRAPH, 12, "fp8", geometry=warm).package.program)
    assert len({codec.encode(program) for program in programs}) == 1
    assert (disabled.hits, disabled.retained, warm.misses) == (0, 0, 0)
    assert warm.hits == disabled.misses > 0


def test_geometry_is_free_of_tiles_and_a_new_plan_computes_only_its_own():
    cold = GeometryCache()
    expand(planned(GRAPH, 12).mid, cold)

    def misses(recipe):
        geometry = GeometryCache.restored(cold.saved())
        expand(planned(GRAPH, 12, recipe=recipe).mid, geometry)
        return geometry.misses

    assert misses({"owners": {"operators": {"block.down": {"rotation": 5}}}}) == 0
    assert 0 < misses({"plans": {"block.down": {"grid": [2, 2, 3]}}}) < cold.misses


def test_a_full_cache_still_computes():
    geometry = GeometryCache(capacity=1500)
    assert compiled(GRAPH, 12, geometry=geometry).cosine() > 0.9999
    assert 0 < geometry.retained <= 1500
    assert len(geometry.entries) < geometry.misses
