"""What an operator may need besides its inputs and attributes, and ONNX's types."""

from attrs import frozen
from onnx import TensorProto

from ipubuild.models.onnx.terms import Terms
from ipubuild.package.steps import TYPES

_FLOATS = {"float": "float32", "float16": "float32", "bfloat16": "float32", "double": "float64"}


@frozen
class Node:
    """A function with the parameter `node` gets this."""

    terms: Terms
    opset: int
    outputs: int


def type_of(code: int) -> str:
    """Narrower floats are widened, as the device has one precision of its own."""
    name: str = TensorProto.DataType.Name(code).lower()
    if name not in (*TYPES, *_FLOATS):
        kind = ", which quantised models use," if name.startswith(("float", "int", "uint")) else ""
        raise ValueError(f"the type {name}{kind} is not supported")
    return _FLOATS.get(name, name)
