"""Operators with random attributes give ONNX Runtime's answers."""

import random

import numpy as np
import pytest
from onnx_models import counts, error, imported, meaning, model, noise, operators, package, right

from ipubuild.core.errors import BuildError
from ipubuild.ipu.sim.device import Device


def of_x(shape, body, opset=18, **tensors):
    return model(f"(float{list(shape)} x) => (float y)", body, opset, **tensors), {"x": noise(*shape)}


def weight(name, *shape):
    return f"{name}:{'x'.join(map(str, shape))}"


def transposed_convolution(choice):
    axes, group = choice.randint(1, 2), choice.choice([1, 1, 2])
    sizes, window, strides, apart = (
        [choice.randint(*span) for _ in range(axes)] for span in ((3, 6), (1, 5), (1, 3), (1, 2))
    )
    whole = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(sizes, window, strides, apart, strict=True)]
    ending = choice.choice(
        [
            f"pads={[choice.randint(0, 1) for _ in range(2 * axes)]}, "
            f"output_padding={[choice.randrange(s) for s in strides]}",
            f"output_shape={[size - choice.randint(0, 2) for size in whole]}",
            *(f'auto_pad="{mode}"' for mode in ("SAME_UPPER", "SAME_LOWER") if min(window) >= max(strides)),
        ]
    )
    settings = f"group={group}, strides={strides}, dilations={apart}, {ending}"
    return of_x(
        (2, 4, *sizes), f"y = ConvTranspose<{settings}>(x, {weight('w', 4, 3, *window)}, b:{3 * group})"
    )


def pooling(choice):
    sizes, window, strides = ([choice.randint(*span) for _ in range(2)] for span in ((3, 7), (2, 9), (1, 9)))
    pads = [choice.randrange(taps) for taps in 2 * window]
    pads[2:] = [
        max(after, taps - size - before)
        for size, taps, before, after in zip(sizes, window, pads, pads[2:], strict=False)
    ]
    op = choice.choice(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
    settings = f"kernel_shape={window}, strides={strides}, pads={pads}, ceil_mode={choice.randint(0, 1)}"
    return of_x((1, 3, *sizes), f"y = {op}{settings}>(x)", 19)


def resizing(choice):
    sizes, mode = (
        [choice.randint(2, 30) for _ in range(2)],
        choice.choice(["nearest", "nearest", "linear", "cubic"]),
    )
    mapping = choice.choice(
        ["asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
    )
    rounding = choice.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mapping == "align_corners" or choice.random() < 0.5:
        target = f'"", #[1,2,{choice.randint(2, 30)},{choice.randint(2, 30)}]'
    else:
        sizes, target = (
            [size + 4 for size in sizes],
            f"#{[1.0, 1.0, *choice.sample([1 / 3, 0.6, 0.7, 0.9, 1.2, 1.5, 3.0], 2)]}",
        )
    settings = f'mode="{mode}", nearest_mode="{rounding}", coordinate_transformation_mode="{mapping}"'
    settings += choice.choice(["", ", antialias=1", ", exclude_outside=1" * (mode == "cubic")]) * (
        mode != "nearest"
    )
    return of_x((1, 2, *sizes), f'y = Resize<{settings}>(x, "", {target})', 19)


def recurrent(choice):
    op, gates, states = choice.choice([("LSTM", 4, 2), ("GRU", 3, 1), ("RNN", 1, 1)])
    direction, steps, size = (
        choice.choice(["forward", "reverse", "bidirectional"]),
        choice.choice([1, 2, 9]),
        choice.choice([5, 16]),
    )
    count = 1 + (direction == "bidirectional")
    operands = ["x", weight("w", count, gates * size, 6), weight("r", count, gates * size, size)]
    optional = [
        weight("b", count, 2 * gates * size),
        "lengths",
        *(weight(name, count, 3, size) for name in "hc"[:states]),
    ]
    optional += [weight("p", count, 3 * size)] * (op == "LSTM")
    operands += [choice.choice([each, '""']) for each in optional]
    settings = f'hidden_size={size}, direction="{direction}"' + choice.choice(["", ", clip=0.7"])
    settings += f", linear_before_reset={choice.randint(0, 1)}" * (op == "GRU")
    names = ["y", "last", "memory"][: 1 + states]
    signature = (
        f"(float[{steps},3,6] x, int32[3] lengths) => ({', '.join(f'float {name}' for name in names)})"
    )
    made = model(signature, f"{', '.join(names)} = {op}<{settings}>({', '.join(operands)})")
    return made, {"x": noise(steps, 3, 6), "lengths": np.array([steps, 1, max(1, steps - 3)], np.int32)}


MAKERS = [transposed_convolution, pooling, resizing, recurrent]


@pytest.mark.parametrize("make", MAKERS)
def test_the_import_means_what_the_file_does(make):
    for seed in range(150):
        made, inputs = make(random.Random(seed))
        got, wanted = meaning(made, inputs), right(made, inputs)
        for name in wanted:
            np.testing.assert_allclose(
                got[name], wanted[name], atol=2e-4, err_msg=f"seed {seed}", strict=True
            )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make", MAKERS)
def test_the_package_gives_that_too(make, seed):
    assert error(*make(random.Random(seed))) < 0.02


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        *(
            (f"y = {op}(x)", 18)
            for op in ("Softplus", "Mish", "Selu", "Softsign", "Sin", "Cos", "Floor", "Ceil")
        ),
        ("y = Elu<alpha=0.3>(x)", 18),
        ("y = Celu<alpha=2.0>(x)", 18),
        ("y = PRelu(x, slope:8x1x1)", 18),
        ("f = Mul(x, #3000.0)  y = Cos(f)", 18),
        ("y = LogSoftmax(x)", 11),
        ("y = LogSoftmax<axis=1>(x)", 13),
        ("y = InstanceNormalization(x, g:8, b:8)", 18),
        ("y = GroupNormalization<num_groups=2>(x, g:8, b:8)", 21),
        ("y = GroupNormalization<num_groups=2>(x, g:2, b:2)", 18),
        ("y = LpNormalization<axis=1>(x)", 18),
        ("y = DepthToSpace<blocksize=2>(x)", 18),
        ('y = DepthToSpace<blocksize=2, mode="CRD">(x)', 18),
        ("y = SpaceToDepth<blocksize=2>(x)", 18),
        ('y = Einsum<equation="bchw,dc->bdhw">(x, w:5x8)', 18),
        ('y = Einsum<equation="...ii->...i">(x)', 18),
        ('y = Einsum<equation="bchw, bchw -> bh">(x, x)', 18),
        ('y = Einsum<equation="bcij,bckj,kl">(x, x, w:6x3)', 18),
        ('y = Einsum<equation="b...w,...v->vb...">(x, w:1x6x3)', 18),
    ],
)
def test_an_operator(body, opset):
    assert error(*of_x((2, 8, 6, 6), body, opset)) < 0.01


def test_attention_is_recognised_in_einsums():
    body = 's = Einsum<equation="bqhd,bkhd->bhqk">(x, x)  p = Softmax(s)'
    body += ' y = Einsum<equation="bhqk,bkhd->bqhd">(p, x)'
    made, inputs = of_x((2, 5, 3, 16), body)
    assert "attention" in operators(imported(made)) and error(made, inputs) < 0.01


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_the_steps_of_a_recurrent_layer_are_rolled(op, gates):
    weights = f"{weight('w', 2, 16 * gates, 8)}, {weight('r', 2, 16 * gates, 16)}"
    made, inputs = of_x((60, 2, 8), f'y = {op}<hidden_size=16, direction="bidirectional">(x, {weights})')
    assert [count >= 57 for count in counts(imported(made))] == [True, True]
    assert error(made, inputs) < 0.02


def test_a_pooling_window_is_clipped_to_its_input():
    made, inputs = of_x(
        (1, 64, 7, 7), "y = AveragePool<kernel_shape=[1280,1280], strides=[1280,1280], ceil_mode=1>(x)"
    )
    assert [node.attributes["window"] for node in imported(made).applications()] == [[7, 7]]
    assert error(made, inputs) < 0.001


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("int64 y", "y = ArgMax<axis=1, keepdims=0>(x)"),
        ("int64 y", "r = Relu(x)  y = ArgMin<axis=-1, select_last_index=1>(r)"),
        ("float v, int64 y", "r = Relu(x)  v, y = TopK<axis=1>(r, #[4])"),
        ("float v, int64 y, float r", "r = Tanh(x)  v, y = TopK<largest=0>(r, #[2])"),
        ("int32 y", "a = ArgMax<axis=2>(x)  b = Gather(#[7,5,3,1,0,9,8], a)  y = Cast<to=6>(b)"),
        ("bool y, int64 n, int64 s", "y = Greater(x, #0.3)  n = Add(ids, #1)  s = Shape(x)"),
        ("int64 y", "g = Greater(x, #0.3)  c = Cast<to=7>(g)  y = ReduceSum<keepdims=0>(c)"),
    ],
)
def test_the_host_makes_integer_outputs_after_the_device(outputs, body):
    made = model(f"(float[2,6,7] x, int64[3] ids) => ({outputs})", body)
    inputs = {"x": noise(2, 6, 7), "ids": np.arange(3)}
    wanted = right(made, inputs)
    for got in Device(package(made)).run(inputs), meaning(made, inputs):
        assert list(got) == list(wanted)
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], atol=1e-5, strict=True)


@pytest.mark.parametrize(("opset", "seen"), [(23, 8), (24, 1)])
def test_a_mask_of_one_key_broadcasts_in_opset_23_and_is_padded_later(opset, seen):
    made = model("(float[1,2,8,16] x, bool[1,1,8,1] m) => (float y)", "y = Attention(x, x, x, m)", opset)
    x = noise(1, 2, 8, 16)
    weights = np.exp(x @ x[:, :, :seen].swapaxes(2, 3) / 4)
    got = Device(package(made)).run({"x": x, "m": np.ones((1, 1, 8, 1), bool)})["y"]
    np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ x[:, :, :seen], atol=0.01)


def test_corners_are_not_aligned_where_runtimes_disagree():
    body = (
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", #[1.0,1.0,0.6,0.6])'
    )
    with pytest.raises(BuildError, match="export it with sizes"):
        imported(of_x((1, 1, 4, 4), body)[0])


@pytest.mark.parametrize("length", [-1, 7])
def test_an_impossible_length_of_a_sequence_is_refused(length):
    body = 'y = RNN<hidden_size=4>(x, w:1x4x6, r:1x4x4, "", lengths)'
    device = Device(package(model("(float[6,2,6] x, int32[2] lengths) => (float y)", body)))
    with pytest.raises(BuildError, match=f"The input lengths holds {length}"):
        device.run({"x": noise(6, 2, 6), "lengths": np.array([6, length])})
