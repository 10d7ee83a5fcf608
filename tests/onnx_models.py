"""Small ONNX models, written in ONNX's text syntax, and their packages."""

import re
from pathlib import Path

import numpy as np
import onnx
from compiling import packaged, planned, relative_error
from onnx import numpy_helper

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.onnx import importer, reference
from ipubuild.ipu.models.onnx.file import File
from ipubuild.ipu.models.onnx.tidying import tidied
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.sim.device import Device


def model(signature, body, opset=18, **tensors):
    """In `body`, `w:3x4` is a random weight, and `#0.5` and `#[1,2]` are constants."""
    random = np.random.default_rng(0)

    def weight(match):
        shape = [int(size) for size in match[2].split("x")]
        values = random.normal(size=shape) / (shape[0] if len(shape) == 2 else 4) ** 0.5
        tensors.setdefault(match[1], values.astype(np.float32))
        return match[1]

    def constant(match):
        values = np.array(eval(match[1], {"inf": np.inf}))
        tensors[name := f"constant{len(tensors)}"] = (
            values.astype("f4") if values.dtype.kind == "f" else values
        )
        return name

    body = re.sub(r"#(\[[^]]*]|[-\w.]+)", constant, re.sub(r"(\w+):(\d[\dx]*)", weight, body))
    made = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g {signature} {{ {body} }}'
    )
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(tensors[name]), name) for name in tensors
    )
    return made


def encoder(layers=3, hidden="-3.4e38", batch="2", **tensors):
    """A causal language model on padded text, with every norm, GELU and attention taken apart."""
    body = """
        x_0 = Gather(table:50x32, ids)
        seen = Cast<to=9>(mask)
        keys = Unsqueeze(seen, #[1,2])
        square = ConstantOfShape<value=bool[1] {1}>(#[12,12])
        earlier = Trilu<upper=0>(square)
        both = And(keys, earlier)
    """
    for i in range(layers):
        layer = """
            m@ = ReduceMean(x@, #[-1])   c@ = Sub(x@, m@)   p@ = Pow(c@, #2.0)
            v@ = ReduceMean(p@, #[-1])   e@ = Add(v@, #1e-5)   r@ = Sqrt(e@)   n@ = Div(c@, r@)
            g@ = Mul(n@, gain@:32)   h@ = Add(g@, bias@:32)
        """
        for each, axes in ("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3"):
            layer += f"""
                {each}p@ = MatMul(h@, w{each}@:32x32)   {each}b@ = Add(b{each}@:32, {each}p@)
                {each}r@ = Reshape({each}b@, #[0,0,4,8])   {each}t@ = Transpose<perm=[{axes}]>({each}r@)
            """
        layer += f"""
            qs@ = Mul(qt@, #0.35)   s@ = MatMul(qs@, kt@)   a@ = Where(both, #0.0, #{hidden})
            t@ = Add(s@, a@)   u@ = Softmax(t@)   nan@ = IsNaN(u@)   w@ = Where(nan@, #0.0, u@)
            o@ = MatMul(w@, vt@)
            ot@ = Transpose<perm=[0,2,1,3]>(o@)   om@ = Reshape(ot@, #[0,0,-1])   y@ = Add(om@, x@)
            up@ = MatMul(y@, wup@:32x48)   d@ = Div(up@, #1.4142135)   f@ = Erf(d@)   f1@ = Add(f@, #1.0)
            f2@ = Mul(up@, f1@)   f3@ = Mul(f2@, #0.5)   down@ = MatMul(f3@, wdown@:48x32)
            x_{i + 1} = Add(down@, y@)
        """
        body += layer.replace("@", f"_{i}")
    signature = f"(int64[{batch},12] ids, int64[{batch},12] mask) => (float logits)"
    return model(signature, body + f"logits = MatMul(x_{layers}, head:32x20)", **tensors)


def text(*spans):
    """Inputs for `encoder`. Each span is the part of one row that is not padding."""
    mask = np.array([[at in span for at in range(12)] for span in spans], np.int64)
    return {"ids": np.random.default_rng(1).integers(0, 50, mask.shape), "mask": mask}


def _file(made):
    return File("model.onnx", onnx.load_model_from_string(made.SerializeToString()), Path)


def imported(made, **sizes):
    return importer.imported(_file(made), sizes)[0]


def right(made, inputs, **sizes):
    return reference.evaluator(_file(made), sizes)[0](inputs)


def package(made, **sizes):
    file, result = tidied(_file(made)), planned(imported(made, **sizes))
    return packaged(result.mid, result.weights, lambda tensor: file.array(file.tensors()[tensor.name]))[1]


def meaning(made, inputs, **sizes):
    """That of the imported graph, in FP32."""
    file = tidied(_file(made))
    return fp32.evaluate(imported(made, **sizes), lambda each: file.array(file.tensors()[each.name]), inputs)


def error(made, inputs, **sizes):
    """The largest relative error of any vector of any output, against ONNX Runtime."""
    got, wanted = Device(package(made, **sizes), refill=True).run(inputs), right(made, inputs, **sizes)
    assert {name: each.shape for name, each in got.items()} == {n: each.shape for n, each in wanted.items()}
    vectors = [[side[name].reshape(-1, side[name].shape[-1]) for side in (got, wanted)] for name in wanted]
    return max(relative_error(*pair) for both in vectors for pair in zip(*both, strict=True))


def operators(graph):
    return [node.op for node in graph.operations() if isinstance(node, ir.Apply)]


def counts(graph):
    return [node.count for node in graph.nodes if isinstance(node, ir.Repeat)]


def noise(*shape, scale=1):
    return (scale * np.random.default_rng(2).normal(size=shape)).astype(np.float16).astype(np.float32)
