"""What an ONNX file means, by ONNX's own evaluator, so that validation also judges the import."""

from collections.abc import Callable, Mapping

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from ipubuild.core.errors import prefixed
from ipubuild.ipu.models.onnx import corrections
from ipubuild.ipu.models.onnx.file import NARROW, File, inlined, opset, type_of
from ipubuild.ipu.models.onnx.shapes import bound
from ipubuild.ipu.package.steps import Array


def evaluator(file: File, sizes: Mapping[str, int]) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """It takes and gives arrays as a package does. An FP16 model is evaluated in FP32. It changes `file`."""
    file = inlined(file)
    _widen(file)
    given = file.inputs()
    shapes = bound(given, sizes)
    types = {each.name: type_of(each.type.tensor_type.elem_type) for each in given}
    failure = f"ONNX's own evaluator fails on {file.name}, so give its right outputs in validate.expected"
    with prefixed(failure, Exception):
        session = ReferenceEvaluator(file.model, new_ops=corrections.for_opset(opset(file.model)))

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
        array = array.astype(np.float32) if tensor.data_type in NARROW else array
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in file.model.graph.node:
        for each in node.attribute:
            if node.op_type == "Cast" and each.name == "to" and each.i in NARROW:
                each.i = TensorProto.FLOAT
