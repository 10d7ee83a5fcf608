"""Finds a file's initializers without reading their values, which protobuf's parser cannot skip."""

import mmap
from collections.abc import Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _SIZED = 0, 2  # Wire types.
_FIXED = {1: 8, 5: 4}  # The bytes of the others.


def initializers(path: Path) -> dict[str, memoryview]:
    """The encoded TensorProto of each name. A damaged file raises a ValueError or a LookupError."""
    with path.open("rb") as stream:
        model = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return {
        str(name, "utf-8"): tensor
        for graph in _fields(model, ModelProto.GRAPH_FIELD_NUMBER)
        for tensor in _fields(graph, GraphProto.INITIALIZER_FIELD_NUMBER)
        for name in _fields(tensor, TensorProto.NAME_FIELD_NUMBER)
    }


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == _VARINT:
            _, at = _varint(message, at)
            continue
        size, at = _varint(message, at) if tag & 7 == _SIZED else (_FIXED[tag & 7], at)
        if tag == number << 3 | _SIZED:
            yield message[at : at + size]
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")
