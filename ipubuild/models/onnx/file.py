"""Reads an ONNX file and its tensors, which may lie in files beside it."""

import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from attrs import frozen
from blake3 import blake3
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ipubuild.errors import BuildError, prefixed

MAX_BYTES = 2**31 - 1  # What protobuf can hold.
_AGAIN = "download or export it again"


@frozen
class File:
    """`name` is for errors. `beside` finds external data, by its path from the model's folder."""

    name: str
    model: onnx.ModelProto
    beside: Callable[[str], Path]

    def tensors(self) -> dict[str, TensorProto]:
        """The initializers, and the tensors of Constant nodes, by the names that nodes read them by."""
        graph = self.model.graph
        found = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.output:
                found |= {node.output[0]: each.t for each in node.attribute if each.name == "value"}
        return found

    def inputs(self) -> list[onnx.ValueInfoProto]:
        """One with an initializer is a weight."""
        tensors = self.tensors()
        return [each for each in self.model.graph.input if each.name not in tensors]

    def external(self) -> list[str]:
        return sorted({self._location(tensor) for tensor in self.every_tensor() if uses_external_data(tensor)})

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        with prefixed(f"{self.name}: the tensor {tensor.name} is damaged", (ValueError, TypeError, KeyError)):
            if uses_external_data(tensor):
                tensor = TensorProto(
                    dims=tensor.dims, data_type=tensor.data_type, raw_data=self._read(tensor)
                )
            return numpy_helper.to_array(tensor)

    def every_tensor(self) -> Iterator[TensorProto]:
        yield from self.model.graph.initializer
        for nodes in self.model.graph.node, *(function.node for function in self.model.functions):
            yield from (each.t for node in nodes for each in node.attribute if each.HasField("t"))

    def _location(self, tensor: TensorProto) -> str:
        given = next((each.value for each in tensor.external_data if each.key == "location"), "")
        location = posixpath.normpath(given)
        if location.split("/")[0] in ("", ".", "..") or "\0" in location:
            raise BuildError(
                f"{self.name}: the data of {tensor.name} are said to be in {given!r}, which is not a file "
                "in the model's folder; save the model again with its data beside it"
            )
        return location

    def _read(self, tensor: TensorProto) -> bytes:
        file, where = self.beside(self._location(tensor)), ExternalDataInfo(tensor)
        start, size = where.offset or 0, file.stat().st_size
        length = size - start if where.length is None else where.length
        if not 0 <= start <= start + length <= size:
            raise BuildError(f"{file} is truncated: it lacks the data of {tensor.name}; {_AGAIN}")
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)


def read(path: Path, name: str, beside: Callable[[str], Path]) -> File:
    if path.stat().st_size > MAX_BYTES:
        raise BuildError(f"{name} is larger than ONNX's limit of 2 GiB; export it with external data")
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise BuildError(f"{name} is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise BuildError(f"{name} is not an ONNX model, or is truncated; {_AGAIN}")
    return File(name, model, beside)


def digest(array: NDArray[Any]) -> str:
    """Identifies a tensor wherever it is saved."""
    hasher = blake3(f"{array.dtype.name} {array.shape}".encode())
    return hasher.update(np.ravel(array).view(np.uint8).data).hexdigest()
