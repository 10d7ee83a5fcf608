"""Values mean what they do in FP32, however they are spelled, or else the run names an overflow."""

import numpy as np
import pytest
from onnx_models import counts, encoder, error, imported, model, noise, operators, package, right
from random_numerics import largest_error, outcome

from ipubuild.core.errors import BuildError
from ipubuild.ipu.package.costs import modelled_cycles
from ipubuild.ipu.sim import settings
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.sim.sandbox import Overflow
from ipubuild.ipu.sim.simulate import Simulator

SEEN = np.arange(32) < np.array([[20], [32], [5], [0]])


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_is_right_or_names_an_overflow(seed):
    assert outcome(seed) in ("right", "overflow")


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(p, #8.0)  e = Softmax(s)  y = Log(e)",
        "a = Add(p, #3000.0)  y = LayerNormalization(a, g:32)",
        "a = Add(p, far)  u = ReduceMean(a, #[0])  y = Sub(a, u)",
        "a = Add(p, infinite)  y = Sigmoid(a)",
        "f = Cast<to=1>(seen)  n = ReduceSum(f, #[1])  d = Max(n, #1e-20)  q = Mul(p, f)  y = Div(q, d)",
        "f = Cast<to=1>(seen)  q = Div(p, f)  y = Where(seen, q, #0.0)",
        "h = Where(seen, p, #-1e30)  y = GatherElements<axis=1>(h, picks)",
        "h = Where(seen, p, #-inf)  y = Gather<axis=1>(h, picks)",
        "r = Gather(masks, picks)  s = Reshape(r, #[4,32])  h = Add(p, s)  y = Softmax(h)",
        "y = Add(p, mask)",
        "h = Add(p, mask)  y = Softmax(h)",
        "h = Add(p, mask)  t = Transpose(h)  y = ReduceMax(t, #[0])",
        "s = Mul(p, #1e-12)  t = Concat<axis=1>(s, tiny)  y = Transpose(t)",
        "c = Equal(odd, #-9999.0)  y = Where(c, #0.0, odd)",
        "c = IsNaN(gaps)  y = Where(c, p, gaps)",
        "y = BatchNormalization(odd, g:32, b:32, centres, ones)",
    ],
)
def test_what_fp16_would_lose(body):
    """p comes from a product, and so is in FP16."""
    floats = {"x": noise(4, 32), "mask": np.where(SEEN, 0, -3e38), "gaps": np.where(SEEN, 1, np.nan)}
    floats["odd"] = -9999 + np.rint(noise(4, 32))
    inputs = {
        name: x.astype("f4")
        for name, x in floats.items()
        if name == "x" or f" {name}" in body.replace("(", " ")
    }
    signature = ", ".join(f"float[4,32] {name}" for name in inputs)
    tensors = {
        "identity": np.eye(32),
        "far": 200 + noise(32),
        "infinite": np.where(SEEN, 0.5, np.inf),
        "masks": np.where(SEEN, 0, -1e9),
        "tiny": 1e-12 * noise(4, 3),
        "centres": np.full(32, -9999.3),
        "ones": np.ones(32),
    }
    made = model(
        f"({signature}, bool[4,32] seen, int64[4,1] picks) => (float y)",
        f"p = MatMul(x, identity)  {body}",
        **{name: each.astype("f4") for name, each in tensors.items()},
    )
    inputs |= {"seen": SEEN, "picks": np.array([[3], [0], [1], [2]])}
    got, wanted = Device(package(made), refill=True).run(inputs)["y"], right(made, inputs)["y"]
    np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3 * np.median(abs(wanted[abs(wanted) < 1e6])))


def test_a_loop_carries_fp32():
    layer = (
        "s@ = Mul(x@, x@)  v@ = ReduceMean(s@, #[1])  c@ = Max(v@, #1e-9)  r@ = Sqrt(c@)  n@ = Div(x@, r@)"
    )
    layer += " p@ = MatMul(n@, w@:32x32)  b@ = Mul(p@, #1e6)"
    body = "x0 = Mul(x, #1e6) "
    body += "".join(f"{layer} x{i + 1} = Add(x@, b@) ".replace("@", str(i)) for i in range(4))
    made = model("(float[4,32] x) => (float x4)", body)
    assert counts(imported(made)) == [4] and error(made, {"x": noise(4, 32)}) < 0.002


@pytest.mark.parametrize("low", [-30.0, -1e4, -1e5, -1e9, -3.4e38])
@pytest.mark.parametrize("masking", ["h = Where(seen, s, LOW)", "h = Add(s, given)"])
def test_attention_s_masks_of_any_size(masking, low):
    body = f"k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  {masking}  t = Div(h, #4.0)  p = Softmax(t)"
    made = model(
        "(float[4,32,16] x, bool[4,1,32] seen, float[4,1,32] given) => (float y)",
        body.replace("LOW", f"#{low}".replace("+", "")) + " y = MatMul(p, x)",
    )
    inputs = {"x": noise(4, 32, 16), "seen": SEEN[:, None], "given": np.where(SEEN, 0, low)[:, None]}
    assert ("attention" in operators(imported(made))) == (low <= -1e9 or "Add" in masking)
    got = Device(package(made)).run(inputs)["y"]
    rows = 3 if (masking, low) == ("h = Add(s, given)", -1e9) else 4  # FP32 leaves only noise of the last.
    assert largest_error(got[:rows], right(made, inputs)["y"][:rows]) < 0.01


@pytest.mark.parametrize("low", ["-inf", "-1e9"])
def test_a_score_may_overflow_only_if_it_is_hidden(low):
    body = f"t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  m = Where(seen, #0.0, #{low})  h = Add(s, m)"
    made = model(
        "(float[1,4,16] q, float[1,32,16] k, bool[32] seen) => (float y)",
        body + " p = Softmax(h) y = MatMul(p, v:32x16)",
    )
    inputs = {"q": 10 + noise(1, 4, 16), "k": noise(1, 32, 16, scale=0.1), "seen": SEEN[0]}
    inputs["k"][0, 25] = 9000
    assert error(made, inputs) < 0.02
    with pytest.raises(Overflow, match=r"^y.* overflows"):
        Device(package(made)).run(inputs | {"seen": SEEN[1]})


def test_a_large_bias_of_the_keys_does_not_swamp_the_scores():
    body = "p = MatMul(x, w:16x16)  k = Add(p, far)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(x, t)"
    made = model(
        "(float[1,8,16] x) => (float y)", body + " a = Softmax(s)  y = MatMul(a, x)", far=noise(16, scale=500)
    )
    assert error(made, {"x": noise(1, 8, 16)}) < 0.01


@pytest.mark.parametrize("cpu", ["wasm", *settings.instruction_sets()])
def test_an_overflow_names_its_operator_and_the_next_run_is_right(cpu, monkeypatch):
    monkeypatch.setenv("IPUBUILD_SIM_CPU", cpu)
    body = "[culprit] p = MatMul(x, w)  q = MatMul(p, u:16x16)  s = Mul(q, #1e-6)  y = Tanh(s)"
    made = model("(float[64,32] x) => (float y)", body, w=np.full((32, 16), 60, "f4"))
    simulator, x = Simulator(package(made)), noise(64, 32)
    for row in 0, 37, 63:
        with pytest.raises(Overflow, match=r"^culprit overflows"):
            next(simulator.run([{"x": np.where(np.arange(64)[:, None] == row, 60, x)}]))
    assert largest_error(next(simulator.run([{"x": x}]))["y"], right(made, {"x": x})["y"]) < 0.002


@pytest.mark.parametrize(
    "body",
    [
        "t = Gather(near_one, i)  d = Sub(#1.0, t)  r = Sqrt(d)  y = Div(x, r)",
        "t = Gather(near_one, i)  d = Sub(#1.0, t)  y = Mul(x, d)",
        "t = Gather(small, i)  y = Log(t)",
        "t = Gather(small, i)  y = Mul(t, #1e9)",
        "t = Gather(small, i)  c = Equal(t, #1e-9)  y = Where(c, x, #1.0)",
        "t = Gather(angles, i)  y = Sin(t)",
        "t = Gather(angles, i)  y = Cast<to=7>(t)",
        "t = Mul(x, #1000.0)  a = MatMul(t, frequencies)  y = Sin(a)",
    ],
)
def test_lookups_and_outer_products_are_not_rounded_before_what_would_show_it(body):
    tables = {
        "near_one": 1 - np.arange(1, 7)[:, None] * 1e-4,
        "small": np.arange(1, 7)[:, None] * 1e-9,
        "angles": 5001 + np.arange(120).reshape(6, 20),
        "frequencies": 0.7 ** np.arange(20)[None],
    }
    tables = {name: each.astype("f4") for name, each in tables.items() if name in body}
    made = model(
        f"(int64[4] i, float[4,1] x) => ({'int64' if 'Cast' in body else 'float'} y)", body, **tables
    )
    assert error(made, {"i": np.array([0, 5, 2, 1]), "x": noise(4, 1)}) < 1e-4


def test_a_table_that_leads_only_to_norms_and_products_stays_in_fp16():
    assert [each.precision for each in package(encoder()).program.host.lookups] == ["fp16"]


def test_a_ranking_sees_what_fp16_would_make_equal():
    body = "p = MatMul(x, w:32x10)  t = Tanh(p)  y = ArgMax<axis=1>(t)"
    assert (
        error(model("(float[64,32] x) => (int64 y)", body), {"x": np.clip(noise(64, 32), -1, 1) * 3.5}) == 0
    )


@pytest.mark.parametrize("width", [24, 100, 9000])
def test_the_norm_of_a_flat_row_is_its_bias(width):
    body = f"s = Mul(x, #1000.1)  y = LayerNormalization<epsilon=1e-12>(s, g:{width}, b)"
    made = model(f"(float[3,{width}] x) => (float y)", body, b=np.ones(width, "f4"))
    assert (Device(package(made)).run({"x": np.tile(noise(3, 1), width)})["y"] == 1).all()


def test_a_value_in_fp32_overflows_where_a_product_takes_it():
    made = model("(float[4,32] x) => (float y, float e)", "e = Exp(x)  [last] y = MatMul(e, w:32x8)")
    with pytest.raises(Overflow, match=r"^last overflows"):
        Device(package(made)).run({"x": noise(4, 32, scale=20)})


@pytest.mark.parametrize(("type", "value"), [("uint8", 300), ("uint8", -1), ("int16", 40_000), ("bool", 2)])
def test_an_input_outside_its_type_is_refused(type, value):
    made = model(f"({type}[4] x) => (float y)", "f = Cast<to=1>(x)  y = Mul(f, #0.5)")
    with pytest.raises(BuildError, match=f"holds {value}; x takes {type}"):
        Device(package(made)).run({"x": np.array([0, 1, value, 0])})


def test_float_arithmetic_on_an_integer_image_is_the_device_s():
    start = "(uint8[1,8,8,3] x) => (float y)"
    cast, ending = "t = Transpose<perm=[0,3,1,2]>(x)  f = Cast<to=1>(t)", " y = Conv(n, w:4x3x3x3)"
    plain = model(start, f"{cast}  n = Identity(f)" + ending)
    made = model(start, f"{cast}  s = Div(f, #255.0)  c = Sub(s, #0.45)  n = Div(c, #0.22)" + ending)
    assert {step.op for step in imported(made).host} == {"transpose", "cast"}
    assert modelled_cycles(package(made).program) > modelled_cycles(package(plain).program)
    assert error(made, {"x": np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3))}) < 0.01


def test_the_usual_layers_stay_in_fp16():
    body = """
        a = MatMul(x, u:32x32)  b = Add(a, c:32)  g = Relu(b)  s = Mul(g, scale:32)  r = Add(s, x)
        n = LayerNormalization(r, gain:32)  m = ReduceMean(n, #[0])  y = MatMul(m, v:32x8)
    """
    assert not [
        name for name in package(model("(float[4,32] x) => (float y)", body)).kernels if "fp32" in name
    ]
