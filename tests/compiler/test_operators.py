"""Each operator's meaning and its lowering, where random graphs do not reach."""

import itertools
import math
import re

import numpy as np
import pytest
from compiling import compiled, planned, reader

from ipubuild.core.errors import BuildError
from ipubuild.graph import GraphBuilder, Tensor
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.mid.ir import Compute
from ipubuild.ipu.compiler.ops._base import Elementwise
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.package.costs import modelled_cycles
from ipubuild.ipu.package.program import Phase
from ipubuild.ipu.package.receives import receives, sends

RANDOM = np.random.default_rng(0)
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = HALVES[np.isfinite(HALVES)].astype(np.float32)
ELEMENTWISE = [op for op in ops.names() if issubclass(ops.operator_class(op), Elementwise)]


def graph_of(make, **shapes):
    b = GraphBuilder()
    return b.finish(y=make(b, *(b.input(name, shape) for name, shape in shapes.items())))


def meaning(make, **inputs):
    graph = graph_of(make, **{name: array.shape for name, array in inputs.items()})
    return fp32.evaluate(graph, reader(graph), inputs)["y"]


def fragments(result):
    return sum(len(receives(step).tile) for step in result.package.program.steps if isinstance(step, Phase))


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_elementwise_kernel_rounds_its_meaning_over_all_of_fp16(op):
    count = ops.operator_class(op).least_operands()
    others = [
        RANDOM.choice([*FINITE[::64], *range(-4, 5)] + [0, 1, 2, 3, -1, 0.5] * 99, len(FINITE)) for _ in "ab"
    ]
    inputs = {f"x{index}": each.reshape(-1, 31) for index, each in enumerate([FINITE, *others][:count])}
    graph = graph_of(
        lambda b, *operands: b.apply(op, "y", *operands), **{n: x.shape for n, x in inputs.items()}
    )
    with np.errstate(all="ignore"):
        wanted = ops.operator(op, {}).evaluate(*(x.astype(float) for x in inputs.values())).astype(np.float32)
    np.testing.assert_allclose(compiled(graph, 4).run(**inputs)["y"], wanted, rtol=2**-14, atol=2**-22)


@pytest.mark.parametrize("op", ["sigmoid", "exp", "log", "reciprocal", "softmax"])
def test_padding_stays_zero_for_a_kernel_that_sums_it(op):
    def make(b, x):
        return b.sum("sum", b.apply(op, "first", x), -1)

    assert compiled(graph_of(make, x=(5, 21)), 2).error(x=RANDOM.uniform(2, 3, (5, 21))) < 0.002


def test_a_chain_is_one_call_with_fp32_inside():
    def make(b, x, y):
        return b.sqrt("root", b.add("sum", b.multiply("xx", x, x), b.multiply("yy", y, y)))

    graph, inputs = (
        graph_of(make, x=(6, 40), y=(6, 40)),
        {"x": np.full((6, 40), 3e3), "y": np.full((6, 40), 4e3)},
    )
    fused, apart = compiled(graph, 2), compiled(graph, 2, recipe={"plans": {"xx": {"fused": False}}})
    assert (len(fused.kernels()), len(apart.kernels())) == (1, 2)
    assert (fused.run(**inputs)["y"] == 5000).all() and (apart.run(**inputs)["y"] == 5000).all()
    # Three adds and a GELU on 3 x 48 values at half the rate, with one launch.
    assert modelled_cycles(fused.package.program) == 504 + 3 * 18 * 12 + 462 * 3


def test_a_long_chain_of_many_operands_is_cut_and_numbers_share_a_kernel():
    def make(b, x):
        for index in range(40):
            x = b.add(
                f"add{index}",
                b.multiply(f"scale{index}", x, 1 - index / 99),
                b.parameter(f"p{index}", (3, 20)),
            )
        return x

    result = compiled(graph_of(make, x=(3, 20)), 2)
    assert len(set(result.kernels())) < 5 < len(result.kernels()) < 20
    assert result.error() < 0.002


@pytest.mark.parametrize(
    ("recipe", "calling"),
    [
        ({}, {"fc", "sum"}),
        ({"plans": {"biased": {"grid": [2, 1]}}}, {"fc", "biased", "sum"}),
        ({"owners": {"results": {"biased:add": {"rotation": 1}}}}, {"fc", "biased", "sum"}),
        ({"copies": {"turned:gather": "Direct"}}, {"fc", "sum"}),
        ({"plans": {"query": {"grid": [2, 2, 1]}}}, {"query", "fc", "sum"}),
        ({"plans": {"act": {"grid": [2, 1]}}}, {"act", "fc", "sum"}),
    ],
)
def test_a_recipe_that_names_fused_or_folded_work_gets_just_that_work_back(recipe, calling):
    def make(b, x):
        weight = b.transpose("turned", b.parameter("w", (32, 32)), (1, 0))
        query = b.gelu("act", b.gemm("query", b.parameter("q", (8, 32)), b.parameter("v", (32, 32))))
        return b.add("sum", b.add("biased", b.gemm("fc", x, weight), b.parameter("bias", (32,))), query)

    result = compiled(graph_of(make, x=(8, 32)), 4, recipe=recipe)
    calls = [step for step in result.planned.mid.steps if isinstance(step, Compute)]
    assert {step.site.partition(":")[0] for step in calls} == calling
    assert ("transpose" in result.kernels()) == ("copies" in recipe)
    assert result.error() < 0.002


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_work_on_weights_is_done_as_they_are_packed_in_every_iteration(precision):
    def layers(weight_of):
        b = GraphBuilder()
        body = lambda x: [b.gemm("fc", x, weight_of(b))]  # noqa: E731
        return compiled(b.finish(*b.repeat("layers", 3, [b.input("x", (8, 64))], body)), 4, precision)

    def iterated(b, name, *shape):
        return b.parameter(name, shape, Tensor(name + ".{i}", shape))

    def merged(b):
        update = b.matmul("update", iterated(b, "up", 64, 4), b.parameter("down", (4, 64)))
        half = b.slice("half", b.transpose("turned", iterated(b, "w", 64, 128), (1, 0)), 0, 64, 128)
        return b.multiply("scaled", b.add("merged", half, update), b.exp("scale", b.parameter("s", (64, 1))))

    plain, folded = layers(lambda b: iterated(b, "w", 64, 64)), layers(merged)
    assert modelled_cycles(folded.package.program) == modelled_cycles(plain.package.program)
    assert [len(each) for each in folded.package.weights.values()] == [
        len(each) for each in plain.package.weights.values()
    ]
    assert folded.error() < (0.002 if precision == "fp16" else 0.1)


@pytest.mark.parametrize("size", [-7e4, -1e9, -3e38])
def test_a_mask_that_the_device_computes_hides_keys_whatever_its_size(size):
    def make(b, x, hidden):
        return b.attention("a", x, x, x, heads=1, mask=b.reshape("r", b.multiply("m", hidden, size), (3, 3)))

    x, hidden = RANDOM.normal(size=(1, 3, 16)), np.array([1, 0, 1, 1, 1, 0, 1, 1, 1.0])
    got = compiled(graph_of(make, x=x.shape, hidden=hidden.shape), 2).run(x=x, hidden=hidden)["y"]
    assert got[0] == pytest.approx(np.array([x[0, 1], x[0, 2], np.zeros(16)]), abs=2e-3)


def test_weights_are_folded_in_float64():
    def make(b, x):
        return b.add("sum", x, b.subtract("small", b.add("large", b.constant("c", [1.0, 2.0]), 1e9), 1e9))

    assert compiled(graph_of(make, x=(2,)), 1).run(x=np.zeros(2))["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("values", "complaint"), [([-1.0, 1], "not finite"), ([1e10, 1], "FP16 cannot hold")]
)
def test_a_folded_weight_that_fp16_cannot_hold_is_named(values, complaint):
    with pytest.raises(BuildError, match=f"root.*{complaint}"):
        compiled(graph_of(lambda b, x: b.gemm("fc", x, b.sqrt("root", b.constant("c", [values]))), x=(2,)), 1)


def test_transposes_that_cancel_cost_nothing():
    def scores(b, q, k):
        return b.matmul("scores", q, b.transpose("turned", k, (0, 2, 1)))

    def convolutions(b, x):
        for name in "abc":
            x = b.relu(f"{name}.relu", b.conv(name, x, b.parameter(f"{name}.w", (16, 16, 3, 3)), padding=1))
        return b.mean("mean", x, (2, 3))

    assert "transpose" not in compiled(graph_of(scores, q=(2, 9, 32), k=(2, 20, 32)), 4).kernels()
    assert compiled(graph_of(convolutions, x=(1, 16, 6, 6)), 8).kernels().count("transpose") == 1


def test_a_transpose_that_is_made_in_a_loop_is_not_read_after_it():
    b = GraphBuilder()
    x, y = b.input("x", (20, 24)), b.transpose("y", b.input("z", (24, 20)), (1, 0))
    (looped,) = b.repeat("loop", 2, [y], lambda y: [b.add("inside", y, x)])  # Each add turns x to suit y.
    assert compiled(b.finish(b.add("after", looped, x)), 3).error() < 0.002


@pytest.mark.parametrize(
    "make", [lambda b, x, y: b.add("sum", x, y), lambda b, x, y: b.broadcast("wide", y, x.shape)]
)
def test_a_column_is_sent_once_however_wide_it_is_broadcast(make):
    result = compiled(graph_of(make, x=(1458, 400), y=(1458, 1)), 1472)
    assert fragments(result) <= 2 * 1458
    assert result.error() < 0.001


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.gelu("y", x),
        lambda b, x: b.layernorm("y", x, b.parameter("gain", x.shape[1:]), b.parameter("bias", x.shape[1:])),
        lambda b, x: b.rmsnorm("y", x, b.parameter("gain", x.shape[1:])),
        lambda b, x: b.softmax("y", b.multiply("sharp", b.power("peaks", x, 99), 9)),
        lambda b, x: b.max("y", x, -1),
        lambda b, x: b.mean("y", x, -1),
    ],
)
def test_a_row_longer_than_a_tile_is_cut(make):
    ramp = np.linspace(0, 1, 400_001) * RANDOM.uniform(0.5, 1, (2, 400_001))  # No two parts are alike.
    assert compiled(graph_of(make, x=ramp.shape), 64).error(x=ramp.astype("f2")) < 0.004


@pytest.mark.parametrize(("op", "count"), list(itertools.product(["sum", "mean", "max"], [65, 5000])))
def test_a_deep_reduction_is_made_in_groups(op, count):
    graph = graph_of(lambda b, x: getattr(b, op)("y", x, 0), x=(count, 20))
    assert compiled(graph, 8).error(x=RANDOM.uniform(-3, -1, (count, 20))) < 0.002


@pytest.mark.parametrize(("block", "precision"), list(itertools.product([0, 4], ["fp16", "fp8"])))
def test_attention_scales_its_scores_before_it_stores_them(block, precision):
    graph = graph_of(lambda b, x: b.attention("a", x, x, x, heads=1, scale=2**-5), x=(1, 8, 1024))
    recipe = {"plans": {"a": {"key_block": block}, "a/qk": {"precision": precision}}}
    assert compiled(graph, 4, precision, recipe).error(x=np.full((1, 8, 1024), 12.0)) < 0.002


@pytest.mark.parametrize("block", [0, 4])
def test_masks_from_inputs_hide_keys_and_a_query_that_sees_none_gives_zeros(block):
    b = GraphBuilder()
    x, mask, padding = (
        b.input("x", (2, 11, 16)),
        b.input("mask", (11,)),
        b.input("padding", (2, 11), integer=True),
    )
    masks = {"mask": b.reshape("row", mask, (1, 1, 11)), "padding": padding, "causal": True}
    result = compiled(
        b.finish(b.attention("a", x, x, x, heads=2, **masks)),
        4,
        recipe={"plans": {"a": {"key_block": block}}},
    )
    inputs = {
        "x": RANDOM.normal(size=x.shape),
        "mask": RANDOM.normal(size=11),
        "padding": np.ones((2, 11), int),
    }
    inputs["padding"][1, :5], inputs["mask"][7:9] = 0, [-np.inf, -3e38]
    assert result.error(**inputs) < 0.002
    first = result.run(**inputs)["a"]
    assert not first[1, :5].any()
    inputs["x"][:, 7:9] = 9
    assert np.array_equal(result.run(**inputs)["a"][:, 9:], first[:, 9:])


def test_attention_means_what_a_loop_over_its_heads_gives():
    q, k, v, mask = (RANDOM.normal(size=shape) for shape in ((1, 3, 8), (1, 5, 4), (1, 5, 6), (4, 3, 5)))
    options = {"heads": 4, "kv_heads": 2, "scale": 0.3, "causal": True}
    found = meaning(
        lambda b, q, k, v, mask: b.attention("a", q, k, v, mask=mask, **options), q=q, k=k, v=v, mask=mask
    )
    for head, query in itertools.product(range(4), range(3)):
        shared, seen = head // 2, query + 1
        scores = k[0, :seen, 2 * shared : 2 * shared + 2] @ q[0, query, 2 * head : 2 * head + 2]
        weights = np.exp(0.3 * scores + mask[head, query, :seen])
        wanted = weights / weights.sum() @ v[0, :seen, 3 * shared : 3 * shared + 3]
        np.testing.assert_allclose(found[0, query, 3 * head : 3 * head + 3], wanted, atol=1e-5)


def test_convolution_and_pooling_mean_what_loops_over_their_windows_give():
    x, w = RANDOM.normal(size=(1, 4, 7, 8)), RANDOM.normal(size=(6, 2, 2, 3))
    sliding = {"stride": (2, 3), "padding": (1, (2, 1)), "dilation": (2, 1)}
    convolved = meaning(lambda b, x, w: b.conv("c", x, w, groups=2, **sliding), x=x, w=w)
    highest = meaning(lambda b, x: b.max_pool("p", x, (2, 3), **sliding), x=x)
    means = [
        meaning(lambda b, x, c=c: b.average_pool("p", x, (2, 3), count_padding=c, **sliding), x=x)
        for c in (True, False)
    ]
    assert convolved.shape == (1, 6, 4, 3)
    for output, row, column in itertools.product(range(6), range(4), range(3)):
        places = {(i, j): (2 * row - 1 + 2 * i, 3 * column - 2 + j) for i in range(2) for j in range(3)}
        taps = {tap: x[0, :, a, b] for tap, (a, b) in places.items() if 0 <= a < 7 and 0 <= b < 8}
        first, at = output // 3 * 2, (0, slice(None), row, column)
        wanted = sum(w[output, :, i, j] @ channels[first : first + 2] for (i, j), channels in taps.items())
        assert convolved[at][output] == pytest.approx(wanted, abs=1e-5)
        np.testing.assert_allclose(highest[at], np.max([*taps.values()], axis=0), atol=1e-6)
        np.testing.assert_allclose(
            [each[at] for each in means], [sum(taps.values()) / n for n in (6, len(taps))], atol=1e-6
        )


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((1, 3, 64, 64), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 48, 14, 14), (48, 1, 3, 3), {"padding": 1, "groups": 48}),
        ((1, 64, 9, 9), (96, 32, 3, 3), {"dilation": 2, "groups": 2}),
        ((1, 80, 300), (64, 80, 3), {"stride": 2, "padding": 1}),
    ],
)
@pytest.mark.parametrize(("precision", "most"), [("fp16", 0.002), ("fp8", 0.06)])
def test_the_convolutions_of_real_networks(x, weight, options, precision, most):
    graph = graph_of(
        lambda b, x: b.conv("c", x, b.parameter("w", weight), b.parameter("b", weight[:1]), **options), x=x
    )
    assert compiled(graph, 32, precision).error() < most


def tokens():
    b = GraphBuilder()
    ids, table = b.input("ids", (2, 3), integer=True), b.parameter("table", (70_000, 20))
    marked = b.pad("padded", b.concat("marked", [b.constant("start", [[7], [8]]), ids], 1), ((0, 0), (0, 1)))
    return b.finish(found=b.embedding("words", table, marked), again=b.embedding("more", table, ids))


def test_the_host_looks_up_indices_through_their_views_in_a_table_that_no_tile_could_hold():
    result, ids = compiled(tokens(), 1), np.array([[69_999, 2049, 3], [4, 5, 6]])
    table = reader(result.graph)(Tensor("table", (70_000, 20))).astype("f2")
    assert np.array_equal(result.run(ids=ids)["found"], table[[[7, 69_999, 2049, 3, 0], [8, 4, 5, 6, 0]]])
    assert list(result.package.weights) == ["table0"]
    for wrong, complaint in (ids + 1, "holds 70000"), (-ids, "holds -69999"), (ids * 1.0, "holds float64"):
        with pytest.raises(BuildError, match=f"The input ids {complaint}"):
            result.run(ids=wrong)


def test_fixed_indices_may_pick_from_activations_and_inputs_may_not():
    def picking(ids_of):
        b = GraphBuilder()
        return b.finish(b.embedding("rows", b.exp("table", b.input("x", (5, 20))), ids_of(b)))

    assert compiled(picking(lambda b: b.constant("ids", [[4, 0], [4, 2]])), 2).error() < 0.001
    with pytest.raises(BuildError, match="rows: an index is 5"):
        planned(picking(lambda b: b.constant("ids", [5])))
    with pytest.raises(BuildError, match="the table must depend only on parameters"):
        planned(picking(lambda b: b.input("ids", (2,), integer=True)))


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_row_for_each_image_is_sent_once_to_each_tile(spelled_out):
    def make(b, x, gate):
        gated = b.multiply("gated", x, b.broadcast("wide", gate, x.shape) if spelled_out else gate)
        columns = b.add(
            "columns", b.add("rows", gated, b.parameter("row", (70,))), b.parameter("column", (3136, 1))
        )
        return b.divide("all", columns, b.add("one", b.input("element", (1,)), 3))

    result = compiled(graph_of(make, x=(3, 3136, 70), gate=(3, 1, 70)), 1472)
    assert (
        max(len(sends(step).tile) for step in result.package.program.steps if isinstance(step, Phase))
        < 2 * 20_000  # In FP32 a row has twice the panels.
    )
    assert result.error() < 0.001


def test_an_output_with_a_last_axis_of_one_is_read_where_it_lies():
    result = compiled(graph_of(lambda b, x: b.reshape("y", x, (256, 256, 1)), x=(256, 256)), 4)
    assert (result.kernels(), fragments(result)) == ([], 0)
    assert result.error() < 0.001


def test_an_output_may_have_any_name_and_a_value_several():
    b = GraphBuilder()
    x = b.input("x", (2, 2))
    y = b.exp("y", x)
    outputs = compiled(b.finish(y, x=y, **{"self": x, "a b": y}), 2).run(x=np.zeros((2, 2)))
    assert {name: each.max() for name, each in outputs.items()} == {"y": 1, "x": 1, "self": 0, "a b": 1}
    with pytest.raises(BuildError, match="two outputs have this name"):
        b.finish(y, y=x)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda b, x: b.concat("n", [], 0), "it needs at least one part"),
        (lambda b, x: b.concat("n", [x, x], 3), "has no axis 3"),
        (lambda b, x: b.multiply("n", x, b.input("z", (5,))), "do not broadcast"),
        (lambda b, x: b.multiply("n", x), "its operands are x, y"),
        (lambda b, x: b.multiply("n", x, [1, 2]), "a Value or a number"),
        (lambda b, x: b.rmsnorm("n", x), "cannot take 1 operands"),
        (lambda b, x: b.rmsnorm("n", x, x, eps=1), "Did you mean 'epsilon'"),
        (lambda b, x: b.apply("rellu", "n", x), "Did you mean 'relu'"),
        (lambda b, x: b.sum("n", x, (1, -2)), "named twice"),
        (lambda b, x: b.softmax("n", x, 1.5), "expected int"),
        (lambda b, x: b.slice("n", x, 1, 0, 5), "leaves an axis of 4"),
        (lambda b, x: b.slice("n", x, 1, 0, 4, 0), "the step is zero"),
        (lambda b, x: b.transpose("n", x, (0, 1, 1)), "each axis once"),
        (lambda b, x: b.reshape("n", x, (-1, 24)), "must give every size"),
        (lambda b, x: b.take("n", x, axis=1, indices=np.arange(5)), "an index leaves an axis of 4"),
        (lambda b, x: b.conv("n", x, x, padding="same"), "expected int, not 'same'"),
        (lambda b, x: b.repeat("n", 2, [x], lambda x: x), "what its body returns must be a list of Values"),
        (lambda b, x: b.rmsnorm("n", x, b.input("g", (6,)), epsilon=-1), "epsilon is negative"),
        (
            lambda b, x: b.attention("n", x, x, x, heads=2, mask=b.constant("m", np.tri(4) > 0)),
            "use `padding`",
        ),
        (lambda b, x: b.pad("n", x, -1), "a width is negative"),
        (lambda b, x: b.pad("n", x, (1, 1)), "for each axis"),
        (lambda b, x: b.matmul("n", x, x), "the inner sizes are 6 and 4"),
        (lambda b, x: b.attention("n", x, x, x, heads=4), "does not divide into 4 heads"),
        (lambda b, x: b.attention("n", x, x, x, heads=2, kv_heads=1), "k must be 3 wide"),
        (lambda b, x: b.attention("n", x, x, x, heads=2, mask=x), "must broadcast to [2, 2, 4, 4]"),
        (lambda b, x: b.attention("n", x, x, x, heads=2, scale=math.nan), "above zero"),
        (lambda b, x: b.conv("n", x, x, groups=2), "second axis must be 2"),
        (lambda b, x: b.conv("n", x, x, stride=0), "below 1"),
        (lambda b, x: b.max_pool("n", x, 7), "larger than the padded input"),
        (lambda b, x: b.max_pool("n", x, 2, padding=2), "wholly in the padding"),
        (lambda b, x: b.embedding("n", b.parameter("t", (9, 4)), x), "x must be an integer input"),
        (lambda b, x: b.constant("n", [math.nan]), "no NaN"),
        (lambda b, x: b.constant("n", [[1], [2, 3]]), "inhomogeneous"),
        (lambda b, x: b.input("n", (2.5,)), "whole numbers"),
    ],
)
def test_a_faulty_call_names_its_operation_and_the_cause(make, complaint):
    with pytest.raises(BuildError, match=f"^n: .*{re.escape(complaint)}"):
        graph_of(make, x=(2, 4, 6))


def test_a_repeat_needs_a_name():
    with pytest.raises(BuildError, match="a Repeat needs a name"):
        graph_of(lambda b, x: b.repeat("", 2, [x], lambda x: [x])[0], x=(2,))


def test_a_program_that_the_reader_would_refuse_is_not_built():
    with pytest.raises(BuildError, match="would not open: x has 33 axes, and the limit is 32"):
        compiled(graph_of(lambda b, x: b.exp("e", x), x=(1,) * 33), 1)
