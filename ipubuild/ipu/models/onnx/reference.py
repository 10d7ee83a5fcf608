"""What an ONNX file means, by ONNX Runtime, so that validation also judges the import."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.host import cores
from ipubuild.ipu.models.onnx import corrections
from ipubuild.ipu.models.onnx.caches import BRANCH, MASK, caches, present
from ipubuild.ipu.models.onnx.file import NARROW, File, graphs
from ipubuild.ipu.models.onnx.shapes import bound
from ipubuild.ipu.models.onnx.tidying import in_order, tidied
from ipubuild.ipu.package import decoding
from ipubuild.ipu.package.decoding import LOGITS, TOKEN
from ipubuild.ipu.package.steps import Array, Shape

Evaluate = Callable[[Mapping[str, Array]], dict[str, Array]]
_REMEDY = "so give its right outputs in validate.expected"


def evaluator(
    file: File, sizes: Mapping[str, int], outputs: Sequence[str] = (), context: int = 0
) -> tuple[Evaluate, str]:
    """A function that takes and gives arrays as a package does, and whose it is. It may change `file`.

    With a `context`, it takes a sequence of tokens, and gives the logits after each.
    """
    names = [*outputs] or [each.name for each in file.model.graph.output]
    runtime, whose, caveat = onnx_runtime(), "ONNX Runtime", ""
    try:
        session = _session(runtime, file)
    except Exception as error:  # Its errors have no common class.
        whose, caveat = "ONNX's own evaluator", f", as ONNX Runtime cannot load the file ({_reason(error)})"
        file = _widened(tidied(file))
        with prefixed(f"Neither ONNX Runtime nor {whose} can load {file.name}, {_REMEDY}", Exception):
            session = ReferenceEvaluator(file.model, new_ops=corrections.OPERATORS)
    given = file.inputs()
    shapes = {} if context else bound(given, sizes)
    types = {each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in given}
    failure = f"{whose} fails on {file.name}" + f", {_REMEDY}" * (not context)

    def run(wanted: list[str], inputs: Mapping[str, Any]) -> list[Array]:
        feeds = {name: np.asarray(inputs[name], type) for name, type in types.items()}
        return [*map(np.atleast_1d, session.run(wanted, feeds))]

    def evaluate(inputs: Mapping[str, Array]) -> dict[str, Array]:
        with prefixed(failure, Exception), np.errstate(all="ignore"):
            if context:
                return {LOGITS: _decoded(run, caches(file, 0), inputs[TOKEN].ravel())}
            shaped = {name: np.reshape(inputs.get(name, ()), shape) for name, shape in shapes.items()}
            return dict(zip(names, run(names, shaped), strict=True))

    return evaluate, whose + caveat


def _decoded(run: Callable[..., list[Array]], empty: Mapping[str, Shape], tokens: Array) -> Array:
    """The cache grows with each token, as the file means it to."""
    pasts, found = {name: np.zeros(shape) for name, shape in empty.items()}, []
    for position, token in enumerate(tokens):
        step = decoding.run(position, token) | {MASK: np.ones((1, position + 1)), BRANCH: [position > 0]}
        logits, *presents = run([LOGITS, *map(present, pasts)], step | pasts)
        pasts = dict(zip(pasts, presents, strict=True))
        found.append(logits.ravel())
    return np.stack(found)[None]


def onnx_runtime() -> Any:
    """The module, with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this as it is imported.
    os.environ["ORT_LOAD_CONFIG_FROM_MODEL"] = "0"
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise BuildError(
            "validating an ONNX file needs onnxruntime; run `pip install 'ipubuild[onnx]'`"
        ) from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _session(runtime: Any, file: File) -> Any:
    """It runs each node as the file has it."""
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = cores(), 4
    if names := file.locations():
        contents = [np.fromfile(file.beside(name), np.uint8) for name in names]
        options.add_external_initializers_from_files_in_memory(names, contents, [*map(len, contents)])
    return runtime.InferenceSession(file.model.SerializeToString(), options, ["CPUExecutionProvider"])


def _reason(error: Exception) -> str:
    return f"{' '.join(str(error).split()).rpartition(' : ')[2]:.200}"


def _widened(file: File) -> File:
    """In FP32, with its external data brought in and its nodes in order."""
    for tensor in file.every_tensor():
        array = file.array(tensor)
        array = array.astype(np.float32) if tensor.data_type in NARROW else array
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for graph in [*graphs(file.model.graph)][::-1]:
        nodes = in_order(graph, [each.name for each in graph.output])
        del graph.node[:]
        graph.node.extend(nodes)
        for node in graph.node:
            for each in node.attribute:
                if node.op_type == "Cast" and each.name == "to" and each.i in NARROW:
                    each.i = TensorProto.FLOAT
    for given in file.inputs():
        if given.type.tensor_type.elem_type in NARROW:
            given.type.tensor_type.elem_type = TensorProto.FLOAT
    return file
