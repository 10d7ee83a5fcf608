"""What a round proposes, and the fabric-load model."""

import numpy as np
import pytest
from attrs import evolve
from compiling import planned

from ipubuild.ipu.compiler.backend.placement import Placement, Slot
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.low.ir import Block, Exchange, Low, Transfers
from ipubuild.ipu.compiler.mid.ir import Mid
from ipubuild.ipu.compiler.plan.choices import Decision
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.compiler.search import proposals
from ipubuild.ipu.compiler.search.estimate import Estimator
from ipubuild.ipu.compiler.search.fabric import Fabric
from ipubuild.ipu.compiler.search.mappings import Transposition, best_transposition, relabelled
from ipubuild.ipu.compiler.search.problem import Problem
from ipubuild.ipu.compiler.search.proposals import Precisions
from ipubuild.ipu.compiler.search.shortlist import Experience, propose
from ipubuild.ipu.models.architectures import mlp

GRAPH = mlp.graph(tokens=40, width=64, hidden=96, layers=2)
PLACEMENT = Placement(0, 0, 0, {"a": Slot(0x80000, 0, 0), "b": Slot(0x90000, 0, 0)})


def multicast(receivers, words=128, count=1, tiles=4):
    zero = np.zeros(1, int)
    copy = Transfers("copy", "a", "b", np.array([receivers]), zero, zero, zero, zero, zero + words)
    return Low(tiles, {}, (Block("", count, (Exchange((copy,)),)),), {}, 0)


def offered(incumbent, *precisions):
    return [edit for series in proposals.series(incumbent, Precisions(*precisions)) for edit in series]


def attending():
    b = GraphBuilder()
    x = b.input("x", (1, 160, 64))
    q, k, v = (b.gemm(name, x, b.parameter(f"{name}.weight", (64, 64))) for name in "qkv")
    return b.finish(b.gelu("gelu", b.add("sum", b.attention("a", q, k, v, heads=2), x)))


def test_every_alternative_of_every_decision_is_proposed():
    incumbent = planned(attending(), 16, "fp8", {"plans": {"q": {"grid": [2, 2, 2]}}})
    novel = {
        ("plans", "q", "novel"): Decision("q", True, True, (False,)),
        ("novel_table", "q"): Decision("q", 0, 0, (1, 2), (3,)),
    }
    incumbent = evolve(incumbent, decisions=incumbent.decisions | novel)
    wanted = [
        {path: other} for path, made in incumbent.decisions.items() for other in made.others + made.leaner
    ]
    kinds = {path[-1] for edit in wanted for path in edit}
    assert kinds >= {"grid", "passes", "key_block", "paired", "precision", "fused", "budget"}
    edits = offered(incumbent, True, True)
    assert [edit for edit in wanted if edit not in edits] == []


@pytest.mark.parametrize(
    ("precisions", "products"),
    [((), set()), ((True,), {"a/qk", "a/pv"}), ((False, True), {"q", "k", "v"})],
)
def test_precisions_change_only_where_they_may(precisions, products):
    edits = offered(planned(attending(), 16, "fp8"), *precisions)
    assert {path[1] for edit in edits for path in edit if path[-1] == "precision"} == products


def test_a_block_transpose_leaves_an_incomplete_block_alone():
    assert Transposition(8, 2).mapping(11).tolist() == [0, 4, 1, 5, 2, 6, 3, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("mapping", "words", "count", "load"),
    [
        ([0, 1, 2, 3], 128, 1, 64),
        ([0, 2, 1, 3], 128, 1, 128),
        ([0, 1, 2, 3], 126, 1, 126),
        ([0, 1, 2, 3], 128, 3, 192),
    ],
)
def test_a_permutation_gains_only_through_pairing(mapping, words, count, load):
    assert Fabric(multicast([2, 3], words, count), PLACEMENT).score(np.array(mapping))[0] == load


def test_a_mapping_is_proposed_only_if_it_strictly_beats_the_identity():
    mid = Mid(4, {}, {}, {}, ())
    assert best_transposition(mid, multicast([1, 3]), PLACEMENT) == Transposition(4, 2, 64)
    assert best_transposition(mid, multicast([2, 3]), PLACEMENT) == Transposition()


def test_a_mapping_is_only_recipe_entries():
    mapping = Transposition(8, 2).mapping(8)
    recipe = {"owners": {"results": {"block.up:product": {"rotation": 3}}}, "parallel_reductions": 2}
    before = planned(GRAPH, 8, "fp8", recipe)
    after = planned(GRAPH, 8, "fp8", relabelled(before.recipe, GRAPH, mapping.tolist()).as_json())
    assert after.mid.regions == before.mid.regions
    for name, value in before.mid.values.items():
        owners = value.layout.owners
        assert np.array_equal(
            after.mid.values[name].owners.tiles(owners, 8), mapping[value.owners.tiles(owners, 8)]
        )


def test_candidates_are_ranked_distinct_and_promise_a_gain():
    problem = Problem(GRAPH, Machine("fp8", 8), {"block.up": -4, "block.down": -4}, GeometryCache())
    poor = {"plans": {"block.up": {"grid": [8, 1, 1]}, "block.down": {"grid": [1, 1, 3]}}}
    found = propose(problem, parse(poor), Transposition(8, 2, 1), Precisions(), Experience()).candidates
    estimates = [candidate.estimate for candidate in found]
    assert estimates == sorted(estimates)
    assert estimates[-1] == Estimator(GeometryCache()).cycles(planned(GRAPH, 8, "fp8", poor).mid) - 1
    assert found[-1].change.startswith("transpose")
    programs = [
        {repr(planned(GRAPH, 8, "fp8", recipe, drop_stale=True).mid) for recipe in each.recipes}
        for each in found
    ]
    assert len(set().union(*programs)) == len(found) > 5


def test_cast_storage_is_proposed_jointly_singly_and_beside_a_layout_change():
    builder, reuse = GraphBuilder(), "ReuseIfSmaller"
    x = builder.input("x", (100, 384))
    for name in "abc":
        x = builder.gemm(name, x, builder.parameter(f"{name}.weight", (384, 384)))
    graph = builder.finish(x)
    incumbent = planned(graph, 1, "fp8")
    edits = offered(incumbent)
    singles = [{("cast_storage", "sites", f"{name}:left/cast"): reuse} for name in "bc"]
    assert all(edit in edits for edit in (singles[0] | singles[1], *singles))
    for changed, flipped in (("a", "b"), ("b", "bc")):
        twin = proposals.twin({("plans", changed, "grid"): (1, 1, 1)}, incumbent, graph)
        assert twin == {("cast_storage", "operators", name): reuse for name in flipped}
