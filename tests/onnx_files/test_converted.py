"""Files as converters leave them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import counts, encoder, error, imported, meaning, model, noise, operators, text

X = "(float[2,3,4] x) => (float y)"
INPUTS = {"x": noise(2, 3, 4)}


def with_functions(body, *functions, opset=18):
    made = model(X, body)
    made.opset_import.add(domain="local", version=1)
    head = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    made.functions.extend(onnx.parser.parse_function(head + each) for each in functions)
    return made


def test_nodes_may_be_in_any_order():
    made = encoder()
    nodes = list(made.graph.node)[::-1]
    del made.graph.node[:]
    made.graph.node.extend(nodes)
    assert counts(imported(made)) == [3]
    assert error(made, text(range(12), range(5))) < 0.01


@pytest.mark.parametrize(
    ("call", "slope"), [("inner", 0.5), ("outer", 0.5), ("outer<rate=0.25>", 0.25), ("own", 2)]
)
def test_the_default_attributes_of_functions(call, slope):
    made = with_functions(
        f"y = local.{call}(x)",
        "inner <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }",
        "outer <rate> (a) => (b) { b = local.inner <slope: float = @rate> (a) }",
        "own <rate: float = 2.0> (a) => (b) { b = local.outer <rate: float = @rate> (a) }",
    )
    x = INPUTS["x"]
    np.testing.assert_allclose(meaning(made, INPUTS)["y"], np.where(x < 0, slope * x, x))


def test_a_function_keeps_the_meaning_of_its_own_opset():
    body = "f (a) => (b) { s = Softmax(a)  b = ReduceSum<axes=[1,2]>(s) }"
    made = with_functions("m = local.f(x)  y = Softmax(m)", body, opset=11)
    made.graph.output.add(name="m")
    got = meaning(made, INPUTS)
    assert got["m"].ravel() == pytest.approx([1, 1]) and got["y"].shape == (2, 1, 1)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_the_stand_in_for_onnx_runtime_knows_a_function_s_opset(op):
    body = f"f (a) => (b) {{ s = {op}(a)  m = ReduceMean<axes=[2]>(s)  b = Add(s, m) }}"
    assert (
        error(with_functions(f"m = local.f(x)  s = {op}(x)  y = Add(m, s)", body, opset=11), INPUTS) < 0.001
    )


@pytest.mark.parametrize("indices", [[1, 7], [[0, 1], [1, 3]]])
def test_sparse_initializers(indices):
    made = model("(float[3,2] x) => (float y)", "y = MatMul(x, w)")
    values = numpy_helper.from_array(np.array([2, 5], "f4"), "w")
    made.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 4])
    )
    assert error(made, {"x": noise(3, 2)}) < 0.001


@pytest.mark.parametrize(("rows", "op"), [(1, "add"), (3, "multiply")])
def test_an_if_that_shapes_decide(rows, op):
    body = """
        s = Shape<end=1>(x)   c = Equal(s, #[1])   r = Relu(x)
        y = If<
            then_branch = t () => (float a) { w = Constant<value = float[2] {1.5, 2}>()  a = Add(r, w) },
            else_branch = e () => (float a) { w = Constant<value = float[2] {3, 4.5}>()  a = Mul(r, w) }
        >(c)
    """
    made = model("(float[n,2] x) => (float y)", body)
    assert operators(imported(made, n=rows)) == ["relu", op]
    assert error(made, {"x": noise(rows, 2)}, n=rows) < 0.001


def test_layers_that_are_applied_twice_are_rolled_twice():
    layer = "m{0}{1} = MatMul({0}{1}, w{1}:32x32)  {0}{2} = Tanh(m{0}{1}) "
    body = "".join(layer.format(x, i, i + 1) for x in "ab" for i in range(3))
    made = model("(float[4,32] a0, float[2,32] b0) => (float a3, float b3)", body)
    assert counts(imported(made)) == [3, 3]
    assert error(made, {"a0": noise(4, 32), "b0": noise(2, 32)}) < 0.005


def test_the_layernorm_that_onnx_runtime_fuses_at_an_older_opset():
    assert error(model(X, "y = LayerNormalization(x, g:4, b:4)", 14), INPUTS) < 0.002
