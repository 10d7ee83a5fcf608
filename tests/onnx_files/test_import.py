"""Imported models give the answers of ONNX Runtime."""

import numpy as np
import pytest
from attrs import evolve
from onnx_models import counts, encoder, error, imported, model, noise, operators, package, right, text

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.package.form import check_form
from ipubuild.ipu.sim.device import Device

X = "(float[2,6,32] x) => (float y)"
SQUARES = "p = Mul(c, c)  v = ReduceMean(p, #[{0}])  e = Add(#1e-5, v)"
CENTRED = "m = ReduceMean(x, #[{0}])  c = Sub(x, m)  " + SQUARES


@pytest.mark.parametrize("hidden", ["-3.4e38", "-inf", "-10000.0"])
def test_padding_on_either_side_and_a_row_of_nothing_else(hidden):
    made = encoder(hidden=hidden, batch="n")
    assert error(made, text(range(7), range(4, 12), ()), n=3) < 0.01


def test_layers_are_recognised_and_rolled():
    graph = imported(encoder(layers=5))
    assert counts(graph) == [5]
    found = operators(graph)
    assert [found.count(op) for op in ("layernorm", "attention", "gelu", "matmul")] == [1, 1, 1, 4]
    assert not {"softmax", "mean", "erf", "transpose"} & {*found}


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (CENTRED.format(-1) + " r = Sqrt(e)  y = Div(c, r)", "layernorm"),
        (CENTRED.format(1) + " r = Pow(e, #-0.5)  y = Mul(r, c)", "layernorm"),
        (CENTRED.format("1,2") + " r = Sqrt(e)  n = Div(c, r)  y = Add(n, b:32)", "layernorm"),
        ("c = Identity(x) " + SQUARES.format(2) + " r = Sqrt(e) i = Div(#1.0, r) y = Mul(c, i)", "rmsnorm"),
        ("n = LayerNormalization(x, g:32, b:32)  s = Mul(n, h:32)  y = Add(s, c:32)", "layernorm"),
        ("n = ReduceL2(x, #[-1])  c = Clip(n, #1e-12)  y = Div(x, c)", "sum"),
        ("p = Mul(x, x)  s = ReduceSum(p, #[2])  r = Sqrt(s)  y = Div(x, r)", "sum"),
        ("p = Pow(x, #2.0)  s = ReduceSum<keepdims=0>(p, #[1])  y = Pow(s, #0.5)", "sum"),
        ("p = Mul(x, x)  s = ReduceSum(p, #[2])  c = Max(s, #3e7)  r = Pow(c, #-0.5)  y = Mul(x, r)", "sum"),
        ("p = Mul(x, x)  s = ReduceSum(p, #[2])  m = Div(s, #32.0)  e = Add(m, #1e6)  y = Sqrt(e)", "sum"),
        ("e = Exp(x)  s = ReduceSum(e, #[1])  y = Log(s)", "sum"),
    ],
)
def test_what_would_overflow_if_taken_apart(body, op):
    made = model(X, body)
    assert op in operators(imported(made))
    assert error(made, {"x": noise(2, 6, 32, scale=15 if "Exp" in body else 900)}) < 0.005


@pytest.mark.parametrize(("cubic", "ops"), [(0.044715, ["gelu"]), (0.2, None)])
def test_gelu_is_recognised_only_with_its_own_constants(cubic, ops):
    body = f"p = Pow(x, #3.0) c = Mul(p, #{cubic}) s = Add(x, c) u = Mul(s, #0.79788456) t = Tanh(u)"
    made = model(X, body + " g = Add(t, #1.0) h = Mul(x, #0.5) y = Mul(h, g)")
    assert (operators(imported(made)) == ["gelu"]) == bool(ops)
    assert error(made, {"x": noise(2, 6, 32)}) < 0.002


@pytest.mark.parametrize(
    "masking",
    [
        "t = Div(s, #4.0)",
        "d = Mul(s, #0.25)  t = Where(lower, d, #-3.4e38)",
        "n = Not(lower)  t = Where(n, #-inf, s)",
        "a = Where(seen, #0.0, #-3.4e38)  b = Add(a, s)  c = Max(b, #-3.4e38)  t = Mul(c, #0.5)",
        "f = Cast<to=1>(seen)  g = Sub(#1.0, f)  a = Mul(g, #-1e9)  b = Add(learned:3x6x6, a)  t = Add(s, b)",
        "r = Reshape(s, #[6,6,6])  b = Add(r, learned:6x1x6)  t = Reshape(b, #[2,3,6,6])",
        "b = Tanh(s)  c = Add(s, b)  t = Where(seen, c, #-3.4e38)",
        "a = Where(lower, #0.0, #-3.4e38)  b = Add(s, a)  t = Where(seen, b, #-3.4e38)",
        "capped = Tanh(s)  a = Where(seen, #0.0, #-3.4e38)  t = Add(capped, a)",
        "capped = Mul(s, ones)  t = Sub(capped, far)",
        "f = Cast<to=1>(seen)  g = Mul(f, ones)  h = Sub(#1.0, g)  a = Mul(h, #-3.4e38)  t = Add(s, a)",
    ],
)
def test_forms_of_attention(masking):
    body = (
        "k = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(q, k)  " + masking + " p = Softmax(t) y = MatMul(p, x)"
    )
    signature = "(float[2,3,6,16] q, float[2,1,6,16] x, bool[2,1,1,6] seen) => (float y)"
    ones = np.tri(6, dtype="f4")
    made = model(signature, body, lower=ones > 0, ones=ones, far=1e10 * (1 - ones))
    seen = np.arange(6) < np.reshape([4, 0], (2, 1, 1, 1))
    assert ("attention" in operators(imported(made))) == ("capped" not in masking)
    assert error(made, {"q": noise(2, 3, 6, 16), "x": noise(2, 1, 6, 16)[::-1], "seen": seen}) < 0.005


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    "masking",
    [
        "t = Where(seen, x, #-1e9)",
        "a = Where(seen, #0.0, #-3.4e38)  b = Add(x, a)  c = Add(b, bias:32)  t = Div(c, #2.0)",
    ],
)
def test_a_softmax_outside_attention_may_have_every_key_hidden(masking, axis):
    made = model(
        "(float[2,6,32] x, bool[2,6,32] seen) => (float y)", f"{masking} y = Softmax<axis={axis}>(t)"
    )
    seen = (noise(2, 6, 32)[:, ::-1] > 0) & np.reshape([True, False], (2, 1, 1))
    assert error(made, {"x": noise(2, 6, 32), "seen": seen}) < 0.005


def chain(inputs, outputs="x4", scales=(2.0,) * 4):
    body = "x0 = Relu(x) " + "".join(
        f" p{i} = MatMul(x{i}, w{i}:32x32)  s{i} = Mul(p{i}, #{scales[i]})  x{i + 1} = Add(s{i}, {name})"
        for i, name in enumerate(inputs.split())
    )
    return model(f"(float[2,6,32] x) => ({', '.join('float ' + name for name in outputs.split())})", body)


@pytest.mark.parametrize(
    ("made", "loops"),
    [
        (chain("x0 x1 x2 x3"), [4]),
        (chain("x x x x"), [4]),
        (chain("x0 x0 x0 x0"), [4]),
        (chain("x x0 x1 x2"), [2]),
        (chain("x0 x1 x2 x3", "x4 x1"), [4]),
        (chain("x0 x1 x2 x3", "x4 p3"), [4]),
        (chain("x0 x1 x2 x3", scales=(2.0, 2.0, 0.5, 0.5)), [2, 2]),
        (chain("x0 x1 x2 x3", "x1 x2 x3 x4"), [4]),
    ],
)
def test_only_layers_that_are_wired_alike_are_rolled(made, loops):
    assert error(made, {"x": noise(2, 6, 32)}) < 0.005
    assert counts(imported(made)) == loops


def test_a_bias_that_all_layers_share_does_not_keep_the_first_out_of_the_loop():
    layer = "k@ = Transpose<perm=[0,2,1]>(x@)  s@ = MatMul(x@, k@)  t@ = Add(s@, bias)  p@ = Softmax(t@)"
    body = "x0 = Tanh(x)  a = Where(seen, #0.0, #-3.4e38)  bias = Add(a, learned:6x6) "
    body += "".join(
        f"{layer} o@ = MatMul(p@, x@) x{i + 1} = MatMul(o@, w@:8x8) ".replace("@", str(i)) for i in range(3)
    )
    made = model("(float[2,6,8] x, bool[2,1,6] seen) => (float x3)", body)
    assert counts(imported(made)) == [3]
    assert error(made, {"x": noise(2, 6, 8), "seen": noise(2, 1, 6) > 0}) < 0.01


def test_positions_are_worked_out_on_the_host():
    body = """
        kept = Greater(ids, #0)   ones = Cast<to=7>(kept)   places = CumSum(ones, #1)
        far = Mul(places, #1001)   floats = Cast<to=1>(far)   column = Unsqueeze(floats, #[2])
        angles = MatMul(column, frequencies:1x16)   waves = Cos(angles)
        rows = Gather(table:9x16, places)   y = Add(rows, waves)
        last = ArgMax<axis=1, keepdims=0>(places)   picked = Gather<axis=1>(y, last)
    """
    made = model("(int32[2,8] ids) => (float y, float picked)", body.replace("#0", "zero"), zero=np.int32(0))
    assert error(made, {"ids": np.array([[5, 0, 7, 7, 1, 2, 0, 0], [1] * 8], np.int32)}) < 0.002


def test_a_token_out_of_range_names_its_input_and_seeds_span_the_table():
    made = model("(int64[40] ids) => (float y)", "r = Reshape(ids, #[4,10])  y = Gather(table:50x16, r)")
    assert 25 < seeds.inputs(imported(made), 0)["ids"].max() < 50
    with pytest.raises(BuildError, match=r"input ids holds 50.* 0 to 49"):
        Device(package(made)).run({"ids": np.full(40, 50)})


def test_scalars_an_empty_cache_and_a_tiny_guard():
    body = """
        all = Concat<axis=0>(past, x)   top = ReduceMax(all, #[1])   safe = Max(top, #1e-12)
        y = Div(all, safe)   count = Cast<to=1>(n)   total = ReduceSum<keepdims=0>(x)   z = Mul(total, count)
    """
    made = model("(float[p,4] past, float[2,4] x, int64 n) => (float y, float z)", body)
    assert error(made, {"x": np.array([[0, 0, 0, 0], [1, 2, 3, 4]], "f4"), "n": np.array([3])}, p=0) < 0.002


@pytest.mark.parametrize(
    ("body", "opset", "wanted"),
    [
        ("y = MaxPool<kernel_shape=[2], pads=[0,1]>(x)", 12, [4, 4, 2, 2]),
        (
            "y = AveragePool<kernel_shape=[2], strides=[2], pads=[1,0], ceil_mode=1, count_include_pad=1>(x)",
            11,
            [0.5, 2, 2],
        ),
        ("y = BatchNormalization<epsilon=0.0>(x, #[2.0], #[1.0], #[1.0], #[4.0])", 11, [1, 4, 0, 2]),
        ("z = Mul(x, #0.0)  y = Softmax(z)", 11, [0.25] * 4),
        ("y = Pad(x, #[0,0,-1,0,0,1], #7.0)", 13, [4, 0, 2, 7]),
    ],
)
def test_both_sides_know_what_onnx_s_evaluator_does_not(body, opset, wanted):
    made, inputs = (
        model("(float[1,1,4] x) => (float y)", body, opset),
        {"x": np.array([[[1, 4, 0, 2]]], "f4")},
    )
    assert right(made, inputs)["y"].ravel().tolist() == wanted
    made.ir_version = 99  # ONNX Runtime cannot load it then.
    assert right(made, inputs)["y"].ravel().tolist() == wanted
    assert Device(package(made)).run(inputs)["y"].ravel().tolist() == wanted


def test_a_pad_may_crop_more_than_there_is():
    made = model("(float[3] x) => (float y)", "y = Pad(x, #[-4,3], #7.0)")
    assert Device(package(made)).run({"x": noise(3)})["y"].tolist() == [7, 7]


def test_softmax_before_opset_13_spans_the_later_axes():
    made, x = model(X, "y = Softmax(x)", 11), noise(2, 6, 32)
    assert right(made, {"x": x})["y"].sum() == pytest.approx(2)
    assert error(made, {"x": x}) < 0.002


def test_resizing_a_weight_costs_no_cycles():
    body = 'r = Resize<mode="cubic">(w:6x4, "", "", #[6,32])  y = Add(x, r)'
    made = model(X, body)
    assert error(made, {"x": noise(2, 6, 32)}) < 0.002
    assert not [name for name in package(made).kernels if "gemm" in name]


def test_the_first_and_last_products_stay_out_of_fp8():
    body = "a = MatMul(x, u:32x16)  b = MatMul(a, v:16x48)  y = MatMul(b, w:48x8)"
    assert scaled(imported(model(X, body))) == ["b"]
    assert scaled(imported(model(X, "a = MatMul(x, u:32x16)  y = Relu(a)"))) == ["a"]


@pytest.mark.parametrize(
    "change",
    [
        {"op": "eval"},
        {"operands": ("nothing",)},
        {"shape": (1 << 20, 1 << 20)},
        {"type": "object"},
        {"axes": (7,)},
    ],
)
def test_a_package_with_a_malformed_step_is_refused(change):
    program = package(encoder(layers=1)).program
    check_form(program)
    first, *others = program.host.steps
    with pytest.raises(BuildError, match="host's step"):
        check_form(evolve(program, host=evolve(program.host, steps=(evolve(first, **change), *others))))


def test_nonzero_of_constants_repeats_elements_as_torchs_repeat_interleave_does():
    body = "at = NonZero(seen)  pairs = Transpose(at)  picked = GatherND(x, pairs)  y = Tanh(picked)"
    made = model("(float[3,2,16] x) => (float y)", body, seen=np.array([[1, 1], [0, 0], [1, 0]], bool))
    assert error(made, {"x": noise(3, 2, 16)}) < 0.005
