"""What an operator may need besides its inputs and attributes."""

from attrs import frozen

from ipubuild.ipu.models.onnx.terms import Terms


@frozen
class Node:
    """A function with the parameter `node` gets this."""

    terms: Terms
    opset: int
    outputs: int
