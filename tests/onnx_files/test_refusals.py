"""What cannot be compiled is refused before any work, with its cause."""

import onnx
import pytest
from onnx_models import encoder, imported, model

from ipubuild.core.errors import BuildError

X = "(float[2,4] x) => (float y)"


def refusal(made, **sizes):
    with pytest.raises(BuildError) as raised:
        imported(made, **sizes)
    return str(raised.value)


def test_one_message_lists_every_unsupported_operator():
    message = refusal(
        model(X, "[first] a = Tan(x)  [second] b = Tan(a)  c = CumSum(b, #1)  y = acme.Relu(c)")
    )
    assert "Tan: the node 'first' and 1 more" in message
    assert "CumSum of values on the device: the node 'c'" in message
    assert "acme.Relu: the node 'y'" in message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("q = QuantizeLinear(x, #0.1)  y = DequantizeLinear(q, #0.1)", "It is quantised"),
        ("c = Less(x, #0.0)  y = If<then_branch=t () => (float a) {a = Relu(x)}>(c)", "control flow"),
        ("y = com.microsoft.BiasGelu(x, b:4)", "Export it without them"),
        ("y = SimplifiedLayerNormalization(x, g:4)", "Export it without them"),
        ("a = Relu(y)  y = Add(a, x)", "its nodes form a cycle"),
        ("y = Slice(x, #[0], #[0])", "output y: it holds no values"),
        ("y = Shape(x)", "nothing to compile"),
        (f"y, {', '.join(f'p{i}' for i in range(4096))} = Split(x)", "4,097 outputs, and the limit is 4,096"),
        (
            "r = Reshape(x, #[1,1,8])  y = MaxPool<kernel_shape=[20000], pads=[9999,9999]>(r)",
            "limit is 16,384",
        ),
        (
            "r = Tile(x, #[64,64])  t = Unsqueeze(r, #[0,1])  y = MaxPool<kernel_shape=[64,128]>(t)",
            "limit is 536,870,912",
        ),
        ("y = SoftmaxCrossEntropyLoss(x, #[0,1])", "training model"),
        ("y = Dropout(x, #0.5, #True)", "Dropout node 'y': it is in training mode"),
        (
            "s = Cast<to=7>(x)  f = Cast<to=1>(s)  y = Add(f, x)",
            "Add node 'y': it computes with integers made from values on the device",
        ),
        ("y = Reshape(x, #[3,3])", "Reshape node 'y': [2, 4] does not reshape to [3, 3]"),
        ("y = Gather(x, #2)", "an index leaves an axis of 2"),
        ("y = Relu<alpha=1.0>(x)", "alpha"),
        ("y = Relu(z)", "it needs z, which no node makes"),
        ("c = ConstantOfShape(#[20000,20000])  y = ReduceSum(c)", "limit of 134,217,728 values"),
        ("c = Range(#0, #1000000000000, #1)  y = Cast<to=1>(c)", "limit of 134,217,728 values"),
        ("c = Add(u:20000x1, v:20000)  y = ReduceSum(c)", "limit of 134,217,728 values"),
        ("y = Pad(x, #[0,0,0,4000000000])", "limit of 134,217,728 values"),
        ("y = Expand(x, #[100000,100000,1,1])", "past the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_the_cause_is_named(body, words):
    assert words in refusal(model(X, body))


@pytest.mark.parametrize("opset", [10, onnx.defs.onnx_opset_version() + 1])
def test_opsets(opset):
    assert f"opset {opset}, and 11 to" in refusal(model(X, "y = Relu(x)", opset))


def test_an_output_must_have_the_shape_that_is_declared_but_for_a_freed_batch():
    made = model("(float[n,4] x) => (float[1,4] y)", "y = Relu(x)")
    assert imported(made, n=3).shapes()["x"] == (3, 4)
    made = model("(float[n,4] x) => (float[n,5] y)", "y = Relu(x)")
    assert "declares it as [?, 5], and its nodes make [3, 4]" in refusal(made, n=3)


def test_dimensions():
    made = model("(float[batch,?,4] x) => (float y)", "y = Relu(x)")
    assert '[shapes]\n  batch = ...  # in x\n  "x[1]" = ...' in refusal(made)
    assert imported(made, **{"batch": 2, "x[1]": 3}).given()[0].shape == (2, 3, 4)
    assert "Did you mean 'rows'?" in refusal(encoder(batch="rows"), row=2)


def with_functions(depth):
    made = model(X, f"y = local.f{depth}(x)")
    made.opset_import.add(domain="local", version=1)
    for i in range(depth + 1):
        body = f"m = local.f{i - 1}(a)  b = local.f{i - 1}(m)" if i else "b = Tanh(a)"
        head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
        made.functions.append(onnx.parser.parse_function(f"{head} f{i} (a) => (b) {{ {body} }}"))
    return made


def test_functions_are_inlined_within_the_limit_of_nodes():
    assert len(imported(with_functions(2)).nodes) == 5
    assert "limit of 50,000 nodes" in refusal(with_functions(40))
