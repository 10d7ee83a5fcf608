"""Seeded ONNX graphs of elementwise and row-wise operators, and inputs with outliers for them."""

import random

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import model, package, right

from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.sim.sandbox import Overflow

LIMIT = 0.02
# A and B are earlier values, and @ makes a name unique. Each is defined for any finite operands.
STEPS = [
    *(f"Y = {op}(A)" for op in ("Relu", "Tanh", "Sigmoid", "Erf", "Abs", "Neg", "Softplus", "Elu", "Mish")),
    *(f"Y = {op}(A)" for op in ("Selu", "LeakyRelu", "HardSwish", "Softsign", "Softmax", "LogSoftmax")),
    *(f"Y = {op}(A, B)" for op in ("Add", "Sub", "Mul", "Max", "Min")),
    *(f"Y = {op}(A, #{number})" for op in ("Add", "Mul") for number in ("0.3", "-7.0", "1e-6", "3000.0")),
    *(f"Y = {op}(A, v@:WIDTH)" for op in ("Add", "Mul")),
    *(
        f"r@ = {reduction}(A, #[AXIS])  Y = {op}(B, r@)"
        for reduction in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp")
        for op in ("Sub", "Mul")
    ),
    "Y = Pow(A, #2.0)",
    "Y = Pow(A, #3.0)",
    "Y = LayerNormalization(A, g@:WIDTH, b@:WIDTH)",
    "a@ = Abs(A)  Y = Sqrt(a@)",
    "a@ = Abs(A)  e@ = Add(a@, #1e-3)  Y = Log(e@)",
    "a@ = Abs(A)  e@ = Add(a@, #0.1)  Y = Reciprocal(e@)",
    "c@ = Min(A, #30.0)  Y = Exp(c@)",
    "c@ = Clip(A, #-100.0, #100.0)  Y = Sin(c@)",
    "s@ = Mul(A, A)  t@ = ReduceSum(s@, #[AXIS])  e@ = Max(t@, #1e-12)  Y = Div(B, e@)",
    "c@ = Less(A, #0.37)  Y = Where(c@, B, A)",
    "c@ = Greater(x, #1.0)  h@ = Where(c@, #-1e9, A)  Y = Softmax(h@)",
]
# A norm is one choice from each of these in turn.
NORM = [
    [
        "u = ReduceMean(x, #[-1])",
        "t = ReduceSum(x, #[-1])  u = Div(t, #WIDTH.0)",
        "t = Div(x, #WIDTH.0)  u = ReduceSum(t, #[-1])",
        "u = Identity(#0.0)",
    ],
    ["d = Sub(x, u)", "m = Neg(u)  d = Add(m, x)"],
    [
        "s = Mul(d, d)  v = ReduceMean(s, #[-1])",
        "s = Pow(d, #2.0)  q = ReduceSum(s, #[-1])  v = Div(q, #WIDTH.0)",
        "s = Mul(x, x)  q = ReduceMean(s, #[-1])  p = Mul(u, u)  o = Sub(q, p)  v = Max(o, #0.0)",
        "s = ReduceL2(d, #[-1])  q = Mul(s, s)  v = Div(q, #WIDTH.0)",
        "s = ReduceSumSquare(d, #[-1])  v = Div(s, #WIDTH.0)",
        "o = Sub(u, x)  s = Mul(o, o)  v = ReduceMean(s, #[-1])",
    ],
    ["e = Add(v, #1e-12)", "e = Max(v, #1e-9)", "f = Add(#1e-5, v)  e = Clip(f, #0.0, #inf)"],
    [
        "r = Sqrt(e)  i = Reciprocal(r)",
        "i = Pow(e, #-0.5)",
        "r = Reciprocal(e)  i = Sqrt(r)",
        "r = Log(e)  h = Mul(r, #-0.5)  i = Exp(h)",
        "r = Sqrt(e)  i = Div(r, e)",
    ],
    [
        "n = Mul(d, i)  k = Mul(n, gain:WIDTH)  y = Add(k, bias:WIDTH)",
        "k = Mul(i, gain:WIDTH)  a = Mul(x, k)  b = Mul(u, k)  c = Sub(bias:WIDTH, b)  y = Add(a, c)",
        "k = Mul(gain:WIDTH, d)  n = Mul(i, k)  y = Add(bias:WIDTH, n)",
        "j = Sqrt(e)  k = Mul(d, gain:WIDTH)  y = Div(k, j)",
        "a = Mul(x, i)  b = Mul(u, i)  y = Sub(a, b)",
    ],
]


def _steps(choice):
    names, body = ["x"], ""
    for index in range(choice.randint(2, 7)):
        operands = {"AXIS": choice.choice(["-1", "-1", "1"]), "A": names[-1], "B": choice.choice(names)}
        step = choice.choice(STEPS).replace("@", str(index)).replace("Y =", f"y{index} =")
        step = step.replace("AXIS", operands["AXIS"])
        for letter in "AB":
            step = step.replace(f"({letter}", f"({operands[letter]}").replace(
                f" {letter})", f" {operands[letter]})"
            )
            step = step.replace(f" {letter},", f" {operands[letter]},")
        body += f"{step}\n"
        names.append(f"y{index}")
    return body + f"y = Identity({names[-1]})"


def case(seed):
    """A model, its inputs, and whether it is a norm. Half start with a product, which leaves x in FP16."""
    choice, numbers = random.Random(seed), np.random.default_rng(seed)
    is_norm, shape = seed % 4 == 0, (2, choice.choice([3, 8]), choice.choice([5, 24, 64, 100]))
    body = "  ".join(map(choice.choice, NORM)) if is_norm else _steps(choice)
    x = numbers.normal(size=shape).astype(np.float32)
    outliers = numbers.random(shape) < choice.choice([0.01, 0.05])
    x[outliers] = numbers.uniform(-1, 1, outliers.sum()) * choice.choice([100, 1000, 10_000])
    first = "x = Identity(given)"
    if choice.random() < 0.5:
        first, x = "x = MatMul(given, identity)", x.astype(np.float16).astype(np.float32)
    body = f"{first}\n{body}".replace("WIDTH", str(shape[-1]))
    made = model(f"(float{list(shape)} given) => (float y)", body, identity=np.eye(shape[-1], dtype="f4"))
    return made, {"given": x}, is_norm


def largest_error(got, wanted):
    """That of any vector, beside its own size or the mean size if that is more."""
    got, wanted = got.astype(float), wanted.astype(float)
    agree = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        missed = np.linalg.norm(np.where(agree, 0, got - wanted), axis=-1)
    sizes = np.linalg.norm(np.nan_to_num(wanted, posinf=0, neginf=0), axis=-1)
    return np.nan_to_num(missed / np.maximum(sizes, sizes.mean() + 1e-30), nan=np.inf).max()


def outcome(seed):
    """It is `right`, `overflow` or `wrong`. Or it is `unstable`, if FP32 does not settle the answer."""
    made, inputs, is_norm = case(seed)
    try:
        got = Device(package(made), refill=True).run(inputs)["y"]
    except Overflow as error:
        is_named = str(error).split()[0] in {node.output[0] for node in made.graph.node}
        return "overflow" if is_named and not is_norm else "wrong"
    wanted = right(made, inputs)["y"]
    if largest_error(got, wanted) <= LIMIT:
        return "right"
    is_unstable = largest_error(wanted, _in_float64(made, inputs)) > LIMIT / 2
    return "unstable" if is_unstable and not is_norm else "wrong"


def _in_float64(made, inputs):
    for tensor in made.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(float), tensor.name))
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(made).run(None, {"given": inputs["given"].astype(float)})[0]
