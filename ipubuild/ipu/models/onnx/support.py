"""Refuses, before any work, the models that cannot be compiled, and says what they are."""

import re
from collections.abc import Sequence

import onnx

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.onnx.file import FLOATS, STANDARD, File
from ipubuild.ipu.models.onnx.operators import TABLE

CONTROL_FLOW = "It has control flow, and a package runs a fixed sequence. Export one path, with fixed shapes."
MAX_PARTS = 4096  # Outputs of one node.
_HOST_ONLY = ("CumSum", "Mod", "NonZero", "ReduceProd")
_KINDS = {
    r"Quant|\bQLinear|\bQAttention|\bQGemm|Integer|NBits|Bnb4": (
        "It is quantised. Use the model in FP32 or FP16: calibrate makes FP8 from that."
    ),
    r"^(Loop|Scan|SequenceMap)$": CONTROL_FLOW,
    r"Grad|Loss$|\b(Adam|Adagrad|Momentum)$": "It is a training model. Export it for inference.",
    r"^com\.microsoft\.|^SimplifiedLayerNormalization$": (
        "It has operators of ONNX Runtime's own, as its optimiser leaves when it fuses nodes. "
        "Export it without them: with no optimisation, or at the basic level."
    ),
}


def check_operators(file: File, nodes: Sequence[onnx.NodeProto]) -> None:
    if file.model.training_info:
        raise BuildError("it is a training model; export it for inference")
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    floats = {each.name for each in file.inputs() if each.type.tensor_type.elem_type in FLOATS}
    for node in nodes:
        if (parts := len(node.output)) > MAX_PARTS:
            named = f"the {node.op_type} node {label(node)!r}"
            raise BuildError(f"{named} has {parts:,} outputs, and the limit is {MAX_PARTS:,}")
        sources = node.input[:1] if node.op_type == "CastLike" else node.input
        if node.op_type not in ("Shape", "Size", "ArgMax", "ArgMin", "TopK") and floats & {*sources}:
            floats |= {*node.output} - {""}
        op = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
        if op in _HOST_ONLY and floats & {*node.input}:
            op += " of values on the device"
        if op not in TABLE and op != "If":
            unsupported.setdefault(op, []).append(node)
    if unsupported:
        lines = [
            f"  {op}: the node {label(first)!r}" + f" and {len(more):,} more" * bool(more)
            for op, (first, *more) in sorted(unsupported.items())
        ]
        lines += [
            kind for pattern, kind in _KINDS.items() if any(re.search(pattern, op) for op in unsupported)
        ]
        raise BuildError(
            "\n".join(["these operators are not supported (docs/onnx.md lists those that are):", *lines])
        )


def label(node: onnx.NodeProto) -> str:
    """A node need not have a name."""
    return str(node.name or next(iter(node.output), ""))
