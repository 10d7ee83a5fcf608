"""Refuses, before any work, the models that cannot be compiled, and says what they are."""

import re

import onnx

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.onnx.file import FLOATS, STANDARD, File
from ipubuild.ipu.models.onnx.operators import TABLE

_HOST_ONLY = ("ArgMax", "Ceil", "Cos", "CumSum", "Floor", "Mod", "ReduceProd", "Sin")
_KINDS = {
    r"Quant|^QLinear|^QAttention|^QGemm|Integer|NBits|Bnb4": (
        "It is quantised. Use the model in FP32 or FP16: calibrate makes FP8 from that."
    ),
    r"^(If|Loop|Scan|SequenceMap)$": (
        "It has control flow, and a package runs a fixed sequence. Export one path, with fixed shapes."
    ),
    r"Grad|Loss$|^(Adam|Adagrad|Momentum)$": "It is a training model. Export it for inference.",
}


def check_operators(file: File) -> None:
    model = file.model
    if model.training_info:
        raise BuildError("it is a training model; export it for inference")
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    floats = {each.name for each in file.inputs() if each.type.tensor_type.elem_type in FLOATS}
    for node in model.graph.node:
        sources = node.input[:1] if node.op_type == "CastLike" else node.input
        if node.op_type not in ("Shape", "Size") and floats & {*sources}:
            floats |= {*node.output} - {""}
        op = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
        if op in _HOST_ONLY and floats & {*node.input}:
            op += " of values on the device"
        if op not in TABLE:
            unsupported.setdefault(op, []).append(node)
    if unsupported:
        lines = [
            f"  {op}: the node {label(first)!r}" + f" and {len(more):,} more" * bool(more)
            for op, (first, *more) in sorted(unsupported.items())
        ]
        types = [nodes[0].op_type for nodes in unsupported.values()]
        lines += [kind for pattern, kind in _KINDS.items() if any(re.search(pattern, each) for each in types)]
        raise BuildError(
            "\n".join(["these operators are not supported (docs/onnx.md lists those that are):", *lines])
        )


def label(node: onnx.NodeProto) -> str:
    """A node need not have a name."""
    return str(node.name or next(iter(node.output), ""))
