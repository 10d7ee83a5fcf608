"""Each way in which the planner saves cycles keeps the answer, is priced by its rule, and can be undone."""

from random import Random

import numpy as np
import pytest
from compiling import SO400M, compiled, planned
from random_graphs import random_encoder

from ipubuild.ipu.chip import cycles, exchange, formulas
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.backend.schedule import schedule
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.mid.ir import Compute, Mid, Probe, Repeat, Value, identity
from ipubuild.ipu.compiler.mid.layout import Layout, OwnerMap
from ipubuild.ipu.compiler.plan import prices
from ipubuild.ipu.compiler.plan.choices import RecipeError
from ipubuild.ipu.compiler.plan.recipe import Recipe, parse
from ipubuild.ipu.compiler.search.estimate import Estimator
from ipubuild.ipu.package.costs import modelled_cycles
from ipubuild.ipu.package.host import Host, Input
from ipubuild.ipu.package.program import Calls

GEOMETRY = GeometryCache()


def random_case(seed):
    """A recipe of choices that the planner offers, and of grids that cut the rows and the inner axis."""
    random, recipe = Random(seed), Recipe()
    graph, tiles = random_encoder(random), random.choice([2, 5, 8, 16, 33])
    precision = random.choice(["fp16", "fp16", "fp8"])
    for key in (
        "transposed",
        "bands",
        "grid",
        "fused",
        "grid",
        random.choice(["key_block", "precision", ""]),
        "",
    ):
        decisions = planned(graph, tiles, precision, recipe.as_json(), drop_stale=True).decisions
        offers = {
            path: {"transposed": [True], "bands": [True], "key_block": [10, 16]}.get(key, made.others)
            for path, made in decisions.items()
            if key in (path[-1], "") and (made.others or key == "key_block")
        }
        chosen = random.sample(sorted(offers), min(len(offers), 2 if key == "fused" else 1))
        recipe = recipe.edited({path: random.choice(offers[path]) for path in chosen})
    return (
        graph,
        tiles,
        precision,
        planned(graph, tiles, precision, recipe.as_json(), drop_stale=True).recipe.as_json(),
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_encoder_keeps_its_answer(seed):
    case = random_case(seed)
    assert compiled(*case).error() < {"fp16": 0.005, "fp8": 0.14}[case[2]], case[3]


@pytest.mark.parametrize("grid", [[3, 2], [1, 2]])
def test_transposed_values_get_their_bias_in_the_sum(grid):
    b = GraphBuilder()
    x = b.gemm("qkv", b.input("x", (2, 21, 64)), b.parameter("weight", (144, 64)))
    x = b.add("biased", x, b.constant("bias", np.linspace(-3, 3, 144)))
    q, k, v = (b.slice(name, x, 2, 48 * index, 48 * index + 48) for index, name in enumerate("qkv"))
    plans = {f"qkv/{side}": {"grid": [2, 2, 2], "fused": True} for side in ("plain", "transposed")}
    plans |= {"qkv": {"transposed": True}, "biased/transposed": {"grid": grid}}
    result = compiled(b.finish(b.attention("attend", q, k, v, heads=2)), 24, recipe={"plans": plans})
    assert "add_pd" in result.kernels() and "transpose" not in result.kernels()
    assert result.error() < 0.005


def computes(result):
    return {step.site: step for step in result.mid.steps if isinstance(step, Compute)}


def so400m(recipe):
    return planned(SO400M, 1472, "fp8", recipe)


@pytest.fixture(scope="module")
def base():
    return so400m({})


@pytest.mark.parametrize(
    "undone",
    [
        {"plans": {"encoder.up": {"fused": False}}},
        {"plans": {"encoder.qkv": {"transposed": False}}},
        {"plans": {"encoder.attention": {"bands": False}}},
        {"plans": {"encoder.attention": {"hoisted": False}}},
        {"plans": {"encoder.gelu": {"grid": [364, 4]}}},
        {"plans": {"encoder.norm2": {"grid": [729, 1]}}},
        {"cast_before_copies": {"encoder.down:left/cast": False}},
    ],
    ids=str,
)
def test_a_recipe_can_undo_each_choice_which_costs_cycles_and_packs_no_weights(base, undone):
    other = so400m(undone)
    assert other.recipe == parse(undone) == parse(other.recipe.as_json())
    assert Estimator(GEOMETRY).cycles(other.mid) > Estimator(GEOMETRY).cycles(base.mid)
    assert other.weights == base.weights


def test_a_rewritten_part_whose_grid_is_refused_is_not_called_unknown():
    with pytest.raises(RecipeError, match="which takes 2916 tiles"):
        so400m({"plans": {"encoder.qkv/plain": {"grid": [729, 4, 1]}}})


def test_a_product_takes_its_operand_where_its_neighbour_leaves_it(base):
    made, wanted = (base.mid.values[site].layout for site in ("encoder.gelu:bias_gelu", "encoder.down:left"))
    assert {*wanted.rows} < {*made.rows} and "encoder.down:left/pack" not in base.mid.values


@pytest.mark.parametrize(
    ("recipe", "site"),
    [
        ({"plans": {"encoder.qkv": {"grid": [5, 72, 4]}}}, "encoder.attention:v/transpose"),
        ({"owners": {"results": {"encoder.up:sum": {"rotation": 1}}}}, "encoder.up:sum"),
        ({"open_boundaries": ["encoder.up"]}, "encoder.up:sum"),
    ],
)
def test_a_recipe_that_names_work_keeps_just_that_work(base, recipe, site):
    result = so400m(recipe)
    assert site in computes(result) and site not in computes(base)
    assert so400m(result.recipe.as_json()).mid == result.mid


def test_values_that_anything_else_reads_are_not_transposed():
    b = GraphBuilder()
    x = b.input("x", (1, 27, 32))
    v = b.gemm("v", x, b.parameter("weight", (32, 32)))
    mixed = b.attention("attend", x, x, v, heads=2)
    assert ("plans", "v", "transposed") in planned(b.finish(mixed)).decisions
    for graph in b.finish(mixed, v), b.finish(b.add("both", mixed, v)):
        assert ("plans", "v", "transposed") not in planned(graph).decisions


def priced(result, site):
    """The arguments of its calls by name, and their cycles."""
    (step,) = (each for each in result.package.program.steps if isinstance(each, Calls) and each.site == site)
    arguments = dict(zip(dict(step.kernel.arguments), step.arguments.T, strict=True))
    return arguments, formulas.priced(step.kernel, step.arguments, step.addresses)


@pytest.mark.parametrize("grid", [[16, 1], [2, 6]], ids=["rows", "tiled"])
@pytest.mark.parametrize("op", ["add", "gelu", "maximum"])
def test_a_fused_sum_costs_its_parts_less_what_it_saves(op, grid):
    b = GraphBuilder()
    x = b.gemm(
        "product", b.input("x", (grid[0] * (1 if grid[1] == 1 else 40), 64)), b.parameter("weight", (192, 64))
    )
    x = b.apply(op, "last", x, b.parameter("bias", (192,))) if op != "gelu" else b.gelu("last", x)
    plans = {"product": {"grid": [2, 2, 4], "fused": True}, "last": {"grid": grid}}
    result = compiled(b.finish(x), 16, recipe={"plans": plans})
    sizes, fused = priced(result, f"last:{op}")
    rows, columns = sizes["rows"], sizes["columns"]
    assert ("x1_rows" in sizes) == (op != "gelu" and grid[1] > 1)
    restarts = 234 * (columns // 16 - 1) * ("x1_rows" in sizes)
    expected = {
        "add": cycles.partial_sum(rows * columns, 5) + restarts,  # It neither stores the sum nor loads it.
        "gelu": cycles.partial_sum(rows * columns, 4) + cycles.gelu(rows, columns) - 282,
        "maximum": cycles.partial_sum(rows * columns, 4) + cycles.add(rows, columns, 0) - 282 + restarts,
    }
    assert fused.tolist() == expected[op].tolist()
    assert result.error() < 0.002


@pytest.mark.parametrize("parts", [2, 5])
def test_a_norm_in_parts_costs_a_whole_one_on_each_part_and_more(parts):
    b = GraphBuilder()
    x = b.add("offset", b.input("x", (3, 300)), b.constant("steps", np.arange(300) / 10))
    graph = b.finish(b.layernorm("norm", x, b.parameter("gain", (300,)), b.parameter("bias", (300,))))
    result = compiled(graph, 16, recipe={"plans": {"norm": {"grid": [3, parts]}}})
    (_, measuring), (sizes, applying) = (
        priced(result, f"norm:{role}") for role in ("statistics", "layernorm")
    )
    whole = cycles.layernorm(1, -(-sizes["columns"] // 16) * 16)
    assert (measuring + applying >= whole + 132 + cycles.narrow(16 * parts)).all()
    assert result.error() < 0.002


def test_the_schedule_keeps_so400m_near_the_bound_of_its_busiest_lanes(base):
    low = expand(base.mid, GEOMETRY).low
    assert (
        modelled_cycles(schedule(low, place(low, 2)))
        < 1.015 * Estimator(GEOMETRY).cycles(base.mid)
        < 7_000_000
    )


@pytest.mark.parametrize(("heads", "depth", "padded"), [(2, 24, 32), (4, 20, 32), (2, 72, 80), (8, 10, 10)])
def test_heads_that_start_inside_panels_keep_their_place_there(heads, depth, padded):
    b, width = GraphBuilder(), heads * depth
    x = b.input("x", (2, 21, 32))
    q, k, v = (b.gemm(name, x, b.parameter(f"{name}.weight", (width, 32))) for name in "qkv")
    graph = b.finish(b.attention("attend", q, k, v, heads=heads))
    result = compiled(graph, 32, recipe={"plans": {"v": {"transposed": True}}})
    shapes = [result.planned.mid.values[f"attend:{role}"].layout.shape for role in ("qk/left", "pv/product")]
    assert [shape[2] for shape in shapes] == [padded, padded] and result.error() < 0.005


@pytest.mark.parametrize(("tiles", "groups"), [(14, 1), (10, 5)])
def test_a_softmax_mixes_heads_on_a_tile_only_if_that_is_faster(tiles, groups):
    b = GraphBuilder()
    q, k, v = (b.input(name, (1, 48, 80)) for name in "qkv")
    graph = b.finish(b.attention("attend", q, k, v, heads=5, mask=b.input("mask", (48, 48))))
    result = compiled(graph, tiles, recipe={"plans": {"attend/qk": {"grid": [1, 2, 1]}}})
    assert result.planned.mid.values["attend:softmax"].layout.groups == groups and result.error() < 0.005


@pytest.mark.parametrize(("window", "transposes"), [(16, 1), (8, 2)])
def test_patches_of_whole_panels_are_not_transposed(window, transposes):
    b = GraphBuilder()
    weight = b.parameter("weight", (24, 3, window, window))
    x = b.conv("conv", b.input("x", (2, 3, 32, 48)), weight, b.parameter("bias", (24,)), stride=window)
    result = compiled(b.finish(x), 8)
    assert (
        result.kernels().count("transpose") == transposes and result.error() < 0.002
    )  # One is the output's.


def test_a_convolutions_sum_bias_and_relu_are_one_call():
    b = GraphBuilder()
    x = b.conv("conv", b.input("x", (1, 64, 6, 6)), b.parameter("w", (32, 64, 3, 3)), b.parameter("b", (32,)))
    result = compiled(b.finish(b.relu("relu", x)), 16, recipe={"plans": {"conv": {"grid": [1, 2, 8]}}})
    calls = [site for site in computes(result.planned) if "transpose" not in site]
    assert calls == ["conv:product", "relu:relu"] and result.error() < 0.002


@pytest.mark.parametrize(("words", "expected"), [(1, 22), (8, 22), (16, 22), (23, 23), (200, 200)])
def test_the_planner_the_estimate_and_the_schedule_price_a_transfer_alike(words, expected):
    assert exchange.price(np.array(words)) == expected
    rows = -(-words // 8)
    planner = prices.lane(prices.Shard(rows, 64, 1), prices.Shard(rows + 1, 16, 1))
    source = Value("op", Layout((0, rows), (0, 16, 32, 48, 64)), OwnerMap(1), role="input")
    values = {"x": source, "y": Value("op", Layout((0, rows), (0, 64)), OwnerMap())}
    steps = identity("y", "x", source.layout), Probe("y", "y", (rows, 64))
    mid = Mid(5, values, {"x": (rows, 64)}, {}, (Repeat(steps),), Host((Input("x", (rows, 64)),)))
    low = expand(mid).low
    phase = 600 + 52 + 4 * max(22, 8 * rows)
    assert (
        652 + planner,
        Estimator(GEOMETRY).cycles(mid),
        modelled_cycles(schedule(low, place(low, 1))),
    ) == (phase,) * 3
