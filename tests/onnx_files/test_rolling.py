"""Layers that have inputs and outputs of their own."""

import re

import numpy as np
import pytest
from onnx_models import counts, error, imported, meaning, model, noise, package, right

from ipubuild.ipu.compiler.capacity import Shortage
from ipubuild.ipu.compiler.feasibility import Settings
from ipubuild.ipu.compiler.search.advice import advice
from ipubuild.ipu.package.summary import summary

INPUTS = {"x0": noise(4, 32), **{f"in{at}": np.roll(noise(4, 32), at + 1) for at in range(4)}}


def stack(outputs=("x4",), factor=lambda at: 0.5, before="", own="in@", after=""):
    layer = f"p@ = MatMul(x@, w@:32x32)   s@ = Add(p@, {own})   m@ = Mul(s@, #FACTOR)   xNEXT = Tanh(m@) "
    body = "".join(before.replace("@", str(at)) for at in range(4))
    for at in range(4):
        body += layer.replace("@", str(at)).replace("NEXT", str(at + 1)).replace("FACTOR", str(factor(at)))
    given, made = (", ".join(f"float[4,32] {name}" for name in names) for names in (INPUTS, outputs))
    return model(f"({given}) => ({made})", body + after)


@pytest.mark.parametrize(
    "outputs", [("x4",), ("x4", "s0", "s1", "s2", "s3"), ("p2", "x4", "m0"), ("x1", "x2", "x3", "x4")]
)
def test_they_roll_and_keep_their_names_and_order(outputs):
    made = stack(outputs)
    assert (counts(imported(made)), imported(made).unrolled) == ([4], "")
    assert error(made, INPUTS) < 3e-3
    got = meaning(made, INPUTS)
    assert (*got,) == (*package(made).program.outputs,) == outputs
    for name, wanted in right(made, INPUTS).items():
        np.testing.assert_allclose(got[name], wanted, atol=1e-5)


def test_one_value_may_be_two_outputs_and_lead_to_a_label():
    made = stack(("x4", "s1", "again"), after="again = Identity(s1)   label = ArgMax<axis=1>(p2)")
    made.graph.output.add(name="label").type.tensor_type.elem_type = 7
    assert counts(imported(made)) == [4]
    assert error(made, INPUTS) < 3e-3


def test_only_the_iterations_that_are_outputs_cross_the_link():
    sizes = [summary(package(stack(("x4", *names))))["host_link_bytes"] for names in (["p1"], ["p1", "p2"])]
    assert sizes[1]["output"] - sizes[0]["output"] == 4 * 32 * 2


@pytest.mark.parametrize(
    ("made", "reason"),
    [
        (stack(factor=lambda at: 0.5 + at / 8), r"m\d and m\d differ in a constant"),
        (stack(before="r@ = Relu(in@) ", own="r@"), r"s\d reads r\d\. A layer can read"),
        (stack(["y"], after="y = Sum(p0, p1, p2, p3, x4)"), r"p\d is also read by y, which comes after them"),
    ],
)
def test_an_overflow_of_tables_says_what_kept_layers_apart(made, reason):
    graph = imported(made)
    assert not counts(graph)
    said = advice(Shortage("tables", "", 0, 2, 1, ""), graph, Settings("fp16", 8, ""), None)
    assert re.search(f"4 layers are alike, but cannot be one Repeat: {reason}", said)
