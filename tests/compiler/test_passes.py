"""Each of the planner's passes alone, and what holds for any recipe."""

from random import Random

import pytest
from attrs import evolve
from compiling import SO400M, compiled, planned
from random_graphs import random_encoder, random_graph, random_recipe

from ipubuild.core import codec
from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.dump import listing
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.mid.ir import Compute, Copy
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan import planner
from ipubuild.ipu.compiler.plan.lower.walk import Lowered
from ipubuild.ipu.compiler.plan.recipe import Machine, Recipe, parse
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.package.program import Calls

MLP = mlp.graph(tokens=40, width=64, hidden=96, layers=2)


def sending(*sites):
    """A recipe in which these copies of weights are made in every run."""
    return {"resident": dict.fromkeys(sites, False)}


def around(name, graph, recipe=None, tiles=8, precision="fp16"):
    """The program that a pass is given, and the one that it makes."""
    scales = {node.name: 0 for node in graph.applications()}
    before = None
    for done in planner.run(graph, Machine(precision, tiles), scales, parse(recipe or {})):
        program = done.program.mid if isinstance(done.program, Lowered) else done.program
        if done.name == name:
            return before, program
        before = program
    raise AssertionError(name)


def folded(graph):
    return [node.name for node in graph.operations() if isinstance(node, ir.Folded)]


def dense(b, name, x, columns):
    product = b.gemm(name, x, b.parameter(f"{name}.weight", (columns, x.shape[-1])))
    return b.add(f"{name}.add", product, b.parameter(f"{name}.bias", (columns,)))


def sites(mid):
    return [step.site for step in mid.steps]


def tiles_of(mid, name):
    return mid.values[name].owners.tiles(mid.values[name].layout.owners, mid.tiles).tolist()


def test_fold_takes_chains_on_weights_and_stops_at_what_a_recipe_names():
    b = GraphBuilder()
    gain = b.exp("third", b.tanh("second", b.relu("first", b.parameter("w", (1, 32)))))
    graph = b.finish(b.multiply("scaled", b.input("x", (4, 32)), b.broadcast("wide", gain, (4, 32))))
    assert folded(around("fold", graph)[1]) == ["first", "second", "third"]
    assert folded(around("fold", graph, {"plans": {"second": {"grid": [1, 1]}}})[1]) == ["first"]
    assert folded(around("fold", graph, {"plans": {"third": {"folded": False}}})[1]) == ["first", "second"]


def test_a_product_of_weights_too_large_to_store_is_computed_on_the_device():
    b = GraphBuilder()
    x = b.input("x", (1, 512))
    for index in range(4):
        low, high = b.parameter(f"low{index}", (512, 16)), b.parameter(f"high{index}", (16, 512))
        x = b.gemm(f"fc{index}", x, b.matmul(f"weight{index}", low, high))
    result = planned(b.finish(x), 3)
    assert result.recipe == parse({"plans": {f"weight{index}": {"folded": False} for index in range(4)}})


def test_bias_gelu_joins_only_a_vector_whose_sum_nothing_else_reads():
    b = GraphBuilder()
    x = b.input("x", (4, 32))
    joined = b.gelu("joined", dense(b, "a", x, 32), exact=True)
    shared = dense(b, "b", x, 32)
    graph = b.finish(joined, b.gelu("apart", shared), shared, b.gelu("whole", b.add("twice", x, x)))
    before, after = (set(listing(each).splitlines()) for each in around("bias_gelu", graph))
    assert before - after == {"a.add: [4, 32] = add(a, a.bias)", "joined: [4, 32] = gelu(a.add, exact=True)"}
    assert after - before == {"joined: [4, 32] = bias_gelu(a, a.bias, exact=True)"}
    before, after = around("bias_gelu", graph, {"plans": {"a.add": {"grid": [2, 1]}}})
    assert after == before


@pytest.mark.parametrize(
    "recipe", [{"plans": {"qkv": {"transposed": True}}}, {"plans": {"qkv/plain": {"paired": "left"}}}]
)
def test_split_puts_two_sets_of_columns_in_place_of_a_product_its_bias_and_a_slice(recipe):
    b = GraphBuilder()
    x = dense(b, "qkv", b.input("x", (1, 3, 32)), 48)
    q, k, v = (b.slice(name, x, 2, 16 * index, 16 * index + 16) for index, name in enumerate("qkv"))
    graph = b.finish(b.attention("attend", q, k, v, heads=1))
    before, after = (set(listing(each).splitlines()) for each in around("split", graph, recipe))
    assert {line.partition(":")[0] for line in before - after} == {"qkv", "qkv.add", "v"}
    assert after - before == {
        "qkv.add: [1, 3, 32] = gemm(x, qkv.weight, qkv.bias, fp16=False, columns 0:32 of qkv)",
        "v: [1, 3, 16] = transposed gemm(x, qkv.weight, qkv.bias, fp16=False, columns 32:48 of qkv)",
    }
    before, after = around("split", graph, {"plans": {"qkv": {"grid": [1, 3, 1]}}})
    assert after == before


def test_lower_makes_a_call_for_each_product_and_one_for_each_chain():
    b = GraphBuilder()
    graph = b.finish(b.relu("act", dense(b, "fc", b.input("x", (8, 32)), 32)))
    _, mid = around("lower", graph, {"plans": {"fc": {"grid": [4, 2, 1]}}})
    assert [step.site for step in mid.steps if isinstance(step, Compute)] == ["fc:product", "act:relu"]
    assert {name for name, value in mid.values.items() if value.role == "parameter"} == {
        "fc.weight",
        "fc.bias",
    }


def layers(body, *shape):
    b = GraphBuilder()
    x, y = b.input("x", shape), b.input("y", shape)
    return b.finish(*b.repeat("loop", 3, [x], lambda x: [body(b, x, y)]))


def test_hoist_gathers_an_invariant_once():
    graph = layers(lambda b, x, y: b.add("sum", b.softmax("first", x), y), 16, 32)
    recipe = {"plans": {"sum": {"grid": [4, 2]}}}
    before, after = around("hoist", graph, recipe)
    assert "sum:y" in [step.site for step in before.regions[1].body]
    assert after.regions[0].body[-1].site == "sum:y" and "sum:x" in [
        step.site for step in after.regions[1].body
    ]
    assert compiled(graph, 8, recipe=recipe).error() < 0.002


def test_hoist_fills_a_copys_holes_once():
    def body(b, x, y):
        return b.relu("act", b.pad("shifted", b.slice("top", b.add("sum", x, y), 0, 0, 12), [(4, 0), 0]))

    result = compiled(layers(body, 16, 32), 8)
    zeroing = [
        block.count
        for block in result.package.program.blocks
        for step in block.steps
        if isinstance(step, Calls) and step.kernel.name == "zero"
    ]
    assert zeroing == [1] and result.error() < 0.002


@pytest.mark.parametrize(("recipe", "hoisted"), [({}, 2), ({"budget": 90_000}, 0)])
def test_hoist_keeps_within_its_memory_and_a_small_budget(recipe, hoisted):
    def body(b, x, y):
        for index in range(4):
            x = b.softmax(
                f"step{index}", b.pad(f"pad{index}", b.slice(f"top{index}", x, 0, 0, 12), [(4, 0), 0])
            )
        return x

    before, after = around("hoist", layers(body, 16, 128), recipe, tiles=1)
    assert [after.values[name].size for name in after.values.keys() - before.values.keys()] == [
        8192
    ] * hoisted


def test_resident_keeps_the_loaders_tables_whole_if_only_part_of_a_weight_is_read():
    b = GraphBuilder()
    part = b.slice("part", b.parameter("w", (1, 64)), 1, 0, 32)
    graph = b.finish(b.multiply("scaled", b.input("x", (4, 32)), part))
    result = compiled(graph, 4, recipe={"plans": {"part": {"folded": False}}})
    assert {*result.planned.mid.weights} == {"w@fp32", "scaled:y"} and result.error() < 0.002


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_resident_loads_each_layers_weights_on_their_grid_and_packs_the_same_blobs(precision):
    def body(b, x, y):
        weight, bias = (
            b.parameter(name, shape, Tensor(name + "{i}", shape)) for name, shape in shapes.items()
        )
        return b.add("biased", b.gemm("fc", x, weight), bias)

    shapes, copies = {"w": (72, 72), "b": (72,)}, ("fc:right", "biased:bias/tile", "biased:bias")
    graph, recipe = layers(body, 99, 72), {"plans": {"fc": {"grid": [4, 2, 1]}, "biased": {"grid": [2, 3]}}}
    kept, sent = (compiled(graph, 8, precision, recipe | each) for each in ({}, sending(*copies)))
    assert {*kept.planned.mid.weights} == {"fc:right", "biased:bias"}
    assert {*sites(sent.planned.mid)} - {*sites(kept.planned.mid)} == {*copies}
    assert kept.planned.weights == sent.planned.weights
    assert kept.run()["loop.0"].tobytes() == sent.run()["loop.0"].tobytes()


@pytest.mark.parametrize(
    "recipe",
    [
        {"budget": 9000},
        {"copies": {"block.up:right": "Direct"}},
        {"owners": {"inputs": {"block.up.weight": {"rotation": 1}}}},
    ],
)
def test_resident_leaves_a_weight_if_the_recipe_saves_memory_or_names_its_copy_or_its_home(recipe):
    assert "block.up:right" in around("resident", MLP)[1].weights
    assert "block.up:right" in sites(around("resident", MLP, recipe)[1])


def test_balance_moves_small_weights_apart_and_keeps_them_in_their_homes():
    b = GraphBuilder()
    x = b.input("x", (1, 32))
    for name in "abc":
        x = b.multiply(f"times_{name}", x, b.parameter(name, (32,)))
    recipe = sending(*(f"times_c:{role}" for role in ("x/x/y", "x/y", "y")))
    recipe["owners"] = {"inputs": {"c": {"embedding": [7]}}}
    before, after = around("balance", b.finish(x), recipe)
    assert [tiles_of(before, f"{name}@fp32") for name in "abc"] == [[0], [0], [7]]
    assert [tiles_of(after, f"{name}@fp32") for name in "abc"] == [[0], [1], [7]]


def test_group_delays_a_sum_to_the_last_of_its_group():
    b = GraphBuilder()
    x = b.input("x", (3, 64))
    graph = b.finish(*(b.gemm(name, x, b.parameter(f"{name}.weight", (16, 64))) for name in "ab"))
    recipe = {"plans": {name: {"grid": [1, 1, 2]} for name in "ab"}, "parallel_reductions": 2}
    before, after = around("group", graph, recipe)
    assert sites(before).index("a:sum") < sites(before).index("b:product")
    at = sites(after).index("b:product")
    assert sites(after)[at + 1 : at + 5] == ["a:partials", "b:partials", "a:sum", "b:sum"]
    assert (tiles_of(after, "a:sum"), tiles_of(after, "b:sum")) == ([0, 1], [2, 3])


def test_owners_moves_a_call_with_its_operands():
    b = GraphBuilder()
    graph = b.finish(b.relu("act", b.input("x", (2, 32))))
    recipe = {"plans": {"act": {"grid": [2, 1]}}, "owners": {"operators": {"act": {"rotation": 5}}}}
    before, after = around("owners", graph, recipe)
    assert tiles_of(before, "act:relu") == [0, 1]
    assert tiles_of(after, "act:relu") == tiles_of(after, "act:relu/operand0") == [5, 6]


def test_prefetch_sends_a_bias_with_its_products_operands():
    b = GraphBuilder()
    graph = b.finish(dense(b, "fc", b.input("x", (8, 32)), 32))
    recipe = {"plans": {"fc": {"grid": [8, 1, 1]}, "fc.add": {"grid": [8, 1]}}} | sending(
        "fc:right", "fc.add:bias"
    )
    before, after = around("prefetch", graph, recipe)
    assert sites(before).index("fc.add:bias") > sites(before).index("fc:product")
    assert sites(after).index("fc.add:bias") < sites(after).index("fc:product")


@pytest.mark.parametrize("is_read_again", [False, True])
def test_yields_writes_over_a_variable_unless_it_is_still_read(is_read_again):
    b = GraphBuilder()

    def body(x):
        return [b.relu("act", x if is_read_again else b.softmax("first", x))]

    before, after = around("yields", b.finish(*b.repeat("loop", 2, [b.input("x", (8, 32))], body)))
    ((variable, yielded),) = after.regions[1].carried.items()
    assert before.values["act:relu"].alias is None and after.values[yielded].alias == variable
    assert yielded == ("loop:carried[0]/next" if is_read_again else "act:relu")


def test_donate_lays_a_large_cast_over_its_input():
    b = GraphBuilder()
    graph = b.finish(b.gemm("fc", b.relu("act", b.input("x", (128, 512))), b.parameter("w", (16, 512))))
    before, after = around("donate", graph, {"cast_storage": {"default": "ReuseIfSmaller"}}, 1, "fp8")
    assert (before.values["fc:left/cast"].alias, after.values["fc:left/cast"].alias) == (None, "act:relu")


def without_first_copy(mid):
    lost = next(step for step in mid.steps if isinstance(step, Copy))
    return mid.rewritten(lambda region: evolve(region, body=tuple(s for s in region.body if s is not lost)))


@pytest.mark.parametrize(
    "name", ["fold", "bias_gelu", "split", "group", "hoist", "resident", "balance", "donate"]
)
def test_a_faulty_pass_is_stopped_before_the_next(name, monkeypatch):
    def faulty(program, choices):
        return program.replaced({"x": []}) if isinstance(program, ir.Graph) else without_first_copy(program)

    passes, done = planner.passes, []
    monkeypatch.setattr(planner, "passes", lambda setting: passes(setting) | {name: faulty})
    with pytest.raises(BuildError, match=r"is in scope|is not made before it"):
        done.extend(each.name for each in planner.run(MLP, Machine("fp16", 8), {}, Recipe()))
    assert name not in done


def test_one_entry_for_a_fused_operator_changes_nothing_far_from_it():
    base = planned(SO400M, 1472, "fp8")
    other = planned(SO400M, 1472, "fp8", {"plans": {"encoder.out.add": {"grid": [729, 1]}}})
    assert other.recipe == parse({"plans": {"encoder.out.add": {"grid": [729, 1], "fused": False}}})
    changed = {*sites(base.mid)} ^ {*sites(other.mid)}
    near = {"encoder.out", "encoder.out.add", "encoder.residual1", "encoder.norm2", "encoder.residual2"}
    assert "encoder.out.add:add" in changed and {site.partition(":")[0] for site in changed} <= near


def test_an_entry_for_work_that_this_plan_lacks_is_idle():
    recipe = {"copies": {"block.up:left": "Direct"}, "plans": {"block.up": {"bands": False}}}
    result = planned(MLP, 1, recipe=recipe)
    assert result.idle == [("copies", "block.up:left"), ("plans", "block.up", "bands")]
    assert result.mid == planned(MLP, 1).mid


def naming_removed_work(random, graph):
    """Entries for any operators, whether or not the planner has left them work."""
    entries = {}
    for node in random.choices(graph.applications(), k=3):
        name = node.name
        offers = [
            (("plans", name, "grid"), (1, 1, 1) if node.op in ("gemm", "matmul", "conv") else (1, 1)),
            (("plans", f"{name}/transposed", "paired"), "left"),
            (("copies", f"{name}:{random.choice(['x', 'left', 'partials', 'bias'])}"), "Direct"),
            (("owners", "results", f"{name}:{node.op}"), OwnerMap(1)),
            (("open_boundaries", name), True),
        ]
        entries |= [random.choice(offers)]
    return entries


@pytest.mark.parametrize("seed", range(40))
def test_a_recipe_and_its_normal_form_plan_the_same_program(seed):
    random = Random(seed)
    graph = random.choice([random_graph, random_encoder])(random)
    case = graph, random.choice([3, 8, 16]), random.choice(["fp16", "fp8"])
    for _ in range(20):
        try:
            recipe = parse(random_recipe(random, *case)).edited(naming_removed_work(random, graph))
            given = planned(*case, recipe.as_json(), drop_stale=True)
        except BuildError:
            continue
        normal = planned(*case, given.recipe.as_json())
        assert codec.encode(normal.mid) == codec.encode(given.mid)
        assert (normal.weights, normal.recipe, normal.idle) == (given.weights, given.recipe, [])
        if seed % 8 == 0:
            assert compiled(*case, given.recipe.as_json()).cosine() > 0.98
        return
    pytest.fail("No recipe was valid.")
