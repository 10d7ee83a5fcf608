"""What an ONNX file means, by ONNX's own evaluator, so that validation also judges the import."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ipubuild.errors import prefixed
from ipubuild.models.onnx.file import File, inlined, opset, type_of
from ipubuild.models.onnx.shapes import bound
from ipubuild.package.steps import Array

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Softmax(OpRun):
    """Before opset 13 it spans all the axes from `axis` on. ONNX's evaluator knows only the later meaning."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        axes = tuple(range(x.ndim)[next((each.i for each in self.onnx_node.attribute), 1) :])
        weights = np.exp(x - x.max(axes, keepdims=True))
        return (weights / weights.sum(axes, keepdims=True),)


class BatchNormalization(OpRun):
    """Before opset 14, ONNX's evaluator takes it to be in training mode."""

    def _run(self, x: Array, *vectors: Array, epsilon: float, **_: Any) -> tuple[Array]:
        gain, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors)
        return (((x - mean) / np.sqrt(variance + epsilon) * gain + bias).astype(x.dtype),)


def evaluator(file: File, sizes: Mapping[str, int]) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """It takes and gives arrays as a package does. An FP16 model is evaluated in FP32. It changes `file`."""
    file = inlined(file)
    _widen(file)
    version, given = opset(file.model), file.inputs()
    mended: list[Any] = [*[Softmax] * (version < 13), *[BatchNormalization] * (version < 14)]
    shapes = bound(given, sizes)
    types = {each.name: type_of(each.type.tensor_type.elem_type) for each in given}
    failure = f"ONNX's own evaluator fails on {file.name}, so give its right outputs in validate.expected"
    with prefixed(failure, Exception):
        session = ReferenceEvaluator(file.model, new_ops=mended)

    def evaluate(inputs: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {name: np.asarray(inputs.get(name, ()), types[name]).reshape(shapes[name]) for name in shapes}
        with prefixed(failure, Exception), np.errstate(all="ignore"):
            outputs = session.run(None, feeds)
        return {name: np.atleast_1d(each) for name, each in zip(session.output_names, outputs, strict=True)}

    return evaluate


def _widen(file: File) -> None:
    """This also brings in external data."""
    for tensor in file.every_tensor():
        array = file.array(tensor)
        array = array.astype(np.float32) if tensor.data_type in _NARROW else array
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in file.model.graph.node:
        for each in node.attribute:
            if node.op_type == "Cast" and each.name == "to" and each.i in _NARROW:
                each.i = TensorProto.FLOAT
