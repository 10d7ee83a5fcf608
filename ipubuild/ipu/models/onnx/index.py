"""Finds a file's initializers without reading their values, which protobuf's parser cannot skip."""

import mmap
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

from ipubuild.ipu.models.checkpoints.protobuf import fields


def initializers(path: Path) -> dict[str, memoryview]:
    """The encoded TensorProto of each name. Damage raises a ValueError, a LookupError or a TypeError."""
    with path.open("rb") as stream:
        model = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return {
        str(name, "utf-8"): tensor
        for graph in fields(model)[ModelProto.GRAPH_FIELD_NUMBER]
        for tensor in fields(graph)[GraphProto.INITIALIZER_FIELD_NUMBER]
        for name in fields(tensor)[TensorProto.NAME_FIELD_NUMBER]
    }
