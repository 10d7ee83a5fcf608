"""Refuses, before any work, the models that cannot be compiled, and says what they are."""

import re
from collections.abc import Iterable, Mapping

import onnx
from attrs import evolve
from onnx import inliner

from ipubuild.errors import BuildError, prefixed, suggestion
from ipubuild.models.onnx.file import File
from ipubuild.models.onnx.operators import TABLE
from ipubuild.package.steps import Shape

FIRST_OPSET = 11
MAX_NODES = 50_000
_STANDARD = ("", "ai.onnx")
_KINDS = {
    r"Quant|^QLinear|^QAttention|^QGemm|Integer|NBits|Bnb4": (
        "It is quantised. Use the model in FP32 or FP16: calibrate makes FP8 from that."
    ),
    r"^(If|Loop|Scan|SequenceMap)$": (
        "It has control flow, and a package runs one fixed sequence of steps. Export one path, with fixed shapes."
    ),
    r"Grad|Loss$|^(Adam|Adagrad|Momentum)$": "It is a training model. Export it for inference.",
}


def opset(model: onnx.ModelProto) -> int:
    version = max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)
    newest = onnx.defs.onnx_opset_version()
    if not FIRST_OPSET <= version <= newest:
        remedy = "upgrade the onnx package, or export it again" if version > newest else "export it again"
        raise BuildError(f"it has opset {version}, and {FIRST_OPSET} to {newest} are supported; {remedy}")
    return int(version)


def inlined(file: File) -> File:
    """With the model's own functions written out."""
    _check_size(file.model)
    if not file.model.functions:
        return file
    with prefixed("its functions cannot be inlined", (RuntimeError, onnx.checker.ValidationError)):
        return evolve(file, model=inliner.inline_local_functions(file.model))


def _check_size(model: onnx.ModelProto) -> None:
    """Counts the nodes as they will be when the model's own functions are inlined."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    waiting, count = [model.graph.node], 0
    while waiting and count <= MAX_NODES:
        count += len(nodes := waiting.pop())
        waiting += [
            bodies[key] for node in nodes if (key := (node.domain, node.op_type, node.overload)) in bodies
        ]
    if count > MAX_NODES:
        raise BuildError(f"it has more than the limit of {MAX_NODES:,} nodes")


def check_operators(model: onnx.ModelProto) -> None:
    if model.training_info:
        raise BuildError("it is a training model; export it for inference")
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    for node in model.graph.node:
        op = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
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


def bound(inputs: Iterable[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> dict[str, Shape]:
    """The inputs' shapes. A dimension with neither a size nor a name goes by its input and its axis."""
    dimensions: dict[str, list[int | str]] = {}
    for each in inputs:
        if not each.type.tensor_type.HasField("shape"):
            raise BuildError(f"the input {each.name} is not a tensor with a stated shape; export it again")
        dimensions[each.name] = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or f"{each.name}[{axis}]"
            for axis, dim in enumerate(each.type.tensor_type.shape.dim)
        ]
    symbols = {
        dim: name for name, dims in reversed(dimensions.items()) for dim in dims if isinstance(dim, str)
    }
    for key in sorted(sizes.keys() - symbols.keys()):
        raise BuildError(
            f"no input has the dimension {key!r}, which [shapes] names. {suggestion(key, symbols)}"
        )
    if unbound := sorted(symbols.keys() - sizes.keys()):
        keys = [key if re.fullmatch(r"[\w-]+", key, re.ASCII) else f'"{key}"' for key in unbound]
        lines = [f"{key} = ...  # in {symbols[dim]}" for key, dim in zip(keys, unbound, strict=True)]
        raise BuildError(
            "\n  ".join(["some dimensions have no size. Add them to the rule:", "[shapes]", *lines])
        )
    return {
        name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
        for name, dims in dimensions.items()
    }
