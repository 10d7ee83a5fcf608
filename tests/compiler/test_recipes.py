"""Recipes: their identity, their errors, and that each choice changes the program that runs."""

import pytest
from compiling import compiled, planned

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.mid.ir import Compute
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.recipe import parse
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.package.program import Phase
from ipubuild.ipu.package.receives import sends

MLP = mlp.graph(tokens=40, width=64, hidden=96, layers=2)
REVERSED = list(range(8))[::-1]
SPLIT = {name: {"grid": [1, 1, 2]} for name in "qkv"}


def projections(order="qkv", tokens=3, width=64, columns=32):
    builder = GraphBuilder()
    x = builder.input("x", (1, tokens, width))
    made = {
        name: builder.gemm(name, x, builder.parameter(f"{name}.weight", (columns, width))) for name in order
    }
    return builder.finish(builder.attention("attend", made["q"], made["k"], made["v"], heads=2))


def tiles_of(result, name):
    value = result.mid.values[name]
    return value.owners.tiles(value.layout.owners, result.mid.tiles).tolist()


def test_sites_do_not_depend_on_the_order_of_emission():
    forward, backward = (planned(projections(order), 8, "fp8") for order in ("qkv", "vkq"))
    assert forward.decisions.keys() == backward.decisions.keys()
    assert forward.mid.values == backward.mid.values


def test_defaults_spelled_out_are_the_same_recipe():
    base = planned(MLP, 8, "fp8")
    everything = base.recipe.edited({path: made.value for path, made in base.decisions.items()}).as_json()
    spelled = planned(MLP, 8, "fp8", everything)
    assert len(everything["owners"]["results"]) > 10
    assert spelled.recipe == base.recipe == parse({})
    assert spelled.mid == base.mid


def test_only_a_full_identity_domain_normalises_away():
    def normal(size):
        recipe = {"owners": {"operators": {"block.up": {"embedding": list(range(size))}}}}
        return planned(MLP, 8, recipe=recipe).recipe

    assert normal(8) == parse({})
    assert normal(7).entries == ((("owners", "operators", "block.up"), OwnerMap(0, tuple(range(7)))),)
    assert OwnerMap(2, (0, 1, 2)).tiles(3, 8).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("recipe", "complaint"),
    [
        ({"plans": {"block.upp": {"grid": [1, 1, 1]}}}, "names nothing.*Did you mean 'block.up'"),
        ({"plans": {"block.gelu": {"paired": "left"}}}, "does not apply"),
        ({"plans": {"block.up": {"grid": [4, 4, 1]}}}, "takes 16 tiles of 8"),
        ({"plans": {"block.up": {"gird": [1, 1, 1]}}}, "Did you mean 'grid'"),
        ({"cast_storage": {"operators": {"block.dwn": "Separate"}}}, "Did you mean 'block.down'"),
        ({"cast_storage": {"sites": {"block.up:left/cst": "Separate"}}}, "Did you mean 'block.up:left/cast'"),
        ({"cast_storage": {"default": True}}, "cast_storage"),
        ({"in_place_casts": True}, "unknown key in_place_casts"),
        ({"open_boundaries": ["block.up", "block.up"]}, "twice"),
        ({"owners": {"inputs": {"y": {"rotation": 1}}}}, "names nothing"),
        ({"owners": {"inputs": {"x": {"rotation": 8}}}}, "rotation must be below 8"),
        ({"owners": {"inputs": {"x": {"embedding": [1, 1]}}}}, "distinct"),
        ({"owners": {"results": {"block.up:product": {"embedding": [1]}}}}, "cannot hold this result"),
        ({"reduction_groups": [["block.up:product", "block.down:product"]]}, "not a sum"),
        ({"version": 2}, "reads version 1"),
    ],
)
def test_a_faulty_recipe_says_what_is_wrong(recipe, complaint):
    with pytest.raises(BuildError, match=complaint):
        planned(MLP, 8, "fp8", recipe)


def test_a_site_that_another_entry_removes_is_stale():
    home = {"owners": {"results": {"block.up:sum": {"rotation": 1}}}}
    assert planned(MLP, 8, recipe=home | {"plans": {"block.up": {"grid": [2, 2, 2]}}}).recipe.entries
    with pytest.raises(BuildError, match="names nothing"):
        planned(MLP, 8, recipe=home | {"plans": {"block.up": {"grid": [4, 2, 1]}}})


GRID = {"plans": {"block.up": {"grid": [2, 4, 1]}}}


@pytest.mark.parametrize(
    "choice",
    [
        {"plans": {"block.up": {"grid": [2, 2, 2]}}},
        {"plans": {"block.up": {"grid": [2, 4, 1], "paired": "right"}}},
        {"plans": {"block.up": {"grid": [2, 4, 1], "precision": "fp16"}}},
        {"plans": {"block.up": {"grid": [2, 4, 1], "passes": 3}}},
        {"open_boundaries": ["block.up"]},
        {"cast_before_copies": {"block.up:left/cast": False}},
        {"owners": {"inputs": {"x": {"rotation": 3}}}},
        {"owners": {"inputs": {"block.up.weight": {"embedding": [5, 2, 7]}}}},
        {"owners": {"operators": {"block.gelu": {"embedding": [6, 4]}}}},
        {"owners": {"operators": {"block": {"embedding": REVERSED}}}},
        {"owners": {"results": {"block.up:product": {"embedding": REVERSED}}}},
        {"packing_rows": 8},
        {"packing": {"block.up:left": {"rows": 8}}},
        {"packing": {"block.up:left": {"workspace": {"embedding": [7, 3, 1, 2]}}}},
    ],
)
def test_each_choice_changes_the_package_and_keeps_the_answer(choice):
    base, other = (compiled(MLP, 8, "fp8", recipe) for recipe in (GRID, GRID | choice))
    assert codec.encode(other.package.program) != codec.encode(base.package.program)
    assert other.cosine() > 0.99


def test_a_family_local_embedding_composes_with_the_working_domain():
    recipe = GRID | {
        "owners": {"operators": {"block.up": {"embedding": REVERSED}}},
        "packing": {"block.up:left": {"workspace": {"embedding": [5, 0]}}},
    }
    assert tiles_of(planned(MLP, 8, "fp8", recipe), "block.up:left/pack") == [2, 7]


def test_operands_and_yields_away_from_home_are_copied():
    recipe = {
        "owners": {"results": {"block.gelu:gelu": {"embedding": REVERSED}}},
        "open_boundaries": ["block.up"],
    }
    recipe["owners"]["results"]["block:yield[0]"] = {"rotation": 3}
    result = compiled(MLP, 8, recipe=recipe | {"plans": {"block.down": {"grid": [2, 2, 1]}}})
    assert tiles_of(result.planned, "block.gelu:gelu/operand0") == tiles_of(result.planned, "block.gelu:gelu")
    assert result.planned.mid.values["block:carried[0]/next"].alias == "block:carried[0]"
    assert result.cosine() > 0.9999


def test_the_results_of_one_call_are_one_storage_group():
    def homes(statistics):
        results = {"attend:softmax": {"rotation": 1}, "attend:softmax/statistics": statistics}
        return planned(projections(), 8, recipe={"owners": {"results": results}})

    equivalent = homes({"embedding": [*range(1, 8), 0]})
    assert tiles_of(equivalent, "attend:softmax") == tiles_of(equivalent, "attend:softmax/statistics")
    with pytest.raises(BuildError, match="conflicts with the home of attend:softmax"):
        homes({"rotation": 2})


@pytest.mark.parametrize(
    ("grouping", "saved"),
    [
        ({"reduction_groups": [["v:sum", "q:sum", "k:sum"]]}, 2),
        ({"parallel_reductions": 3}, 2),
        ({"parallel_reductions": 2}, 1),
    ],
)
def test_grouped_sums_share_a_phase_on_disjoint_tiles(grouping, saved):
    apart, grouped = (compiled(projections(), 8, recipe={"plans": SPLIT} | each) for each in ({}, grouping))
    phases = [
        sum(isinstance(step, Phase) for step in each.package.program.steps) for each in (apart, grouped)
    ]
    assert phases[0] - phases[1] == saved
    assert not {*tiles_of(grouped.planned, "q:sum")} & {*tiles_of(grouped.planned, "k:sum")}
    assert grouped.run()["attend"].tobytes() == apart.run()["attend"].tobytes()


@pytest.mark.parametrize("grouping", [{"parallel_reductions": 3}, {"disjoint_copy_sources": True}])
def test_the_sums_of_so400ms_projections_are_spread_until_they_are_disjoint(grouping):
    graph, plans = projections("qkv", 729, 1152, 1152), {name: {"grid": [5, 24, 12]} for name in "qkv"}
    assert len(tiles_of(planned(graph, 1472, "fp8", {"plans": plans}), "q:sum")) == 1440
    grouped = compiled(graph, 1472, "fp8", {"plans": plans} | grouping)
    sums = [step for step in grouped.package.program.steps if getattr(step, "site", "").endswith(":sum")]
    tiles = [tile for step in sums if step.site[0] in "qkv" for tile in step.tile.tolist()]
    assert 1300 < len(tiles) == len(set(tiles))
    assert grouped.error() < 0.1


def test_more_sums_than_tiles_share_them():
    grouped = compiled(projections(), 2, recipe={"plans": SPLIT, "parallel_reductions": 3})
    assert [tiles_of(grouped.planned, f"{name}:sum") for name in "kqv"] == [[0], [1], [0]]
    assert grouped.error() < 0.002


def test_disjoint_sources_move_sums_without_reordering_and_an_explicit_home_wins():
    def order(result):
        return [step.site for step in result.mid.steps if isinstance(step, Compute)]

    recipe = {"plans": SPLIT, "disjoint_copy_sources": True}
    moved = planned(projections(), 8, recipe=recipe)
    assert order(moved) == order(planned(projections(), 8, recipe={"plans": SPLIT}))
    assert len({tiles_of(moved, f"{name}:sum")[0] for name in "qkv"}) == 3
    homed = planned(projections(), 8, recipe=recipe | {"owners": {"results": {"v:sum": {"rotation": 7}}}})
    assert tiles_of(homed, "v:sum")[0] == 7


def test_a_group_cannot_delay_a_sum_that_another_member_needs():
    plans = {name: {"grid": [2, 2, 2]} for name in ("block.up", "block.down")}
    with pytest.raises(BuildError, match=r"cannot delay block\.up:sum"):
        planned(MLP, 8, recipe={"plans": plans, "reduction_groups": [["block.up:sum", "block.down:sum"]]})


def test_a_staged_copy_trades_fragments_for_local_calls():
    builder = GraphBuilder()
    graph = builder.finish(builder.slice("part", builder.input("x", (64, 96)), 1, 6, 70))
    moved = {"owners": {"inputs": {"x": {"rotation": 1}}}}
    direct, staged = (
        compiled(graph, 4, recipe=moved | {"copies": {"part:output": mode}}) for mode in ("Direct", "Staged")
    )
    counts = [
        sum(len(sends(step).tile) for step in each.package.program.steps if isinstance(step, Phase))
        for each in (direct, staged)
    ]
    assert counts[1] < counts[0] / 4
    assert staged.run()["part"].tobytes() == direct.run()["part"].tobytes()
