"""Reads an ONNX file and its tensors, which may lie in files beside it."""

import math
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
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.models.checkpoints.layout import refuse_lfs_pointer
from ipubuild.ipu.models.onnx.stored import DAMAGE, ITSELF, PLAIN_TYPES, without_values
from ipubuild.ipu.package.steps import TYPES

MAX_BYTES = 2**31 - 1  # What protobuf can hold.
FIRST_OPSET = 11
STANDARD = ("", "ai.onnx")  # The domains of ONNX's own operators.
NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64"}
FLOATS |= dict.fromkeys(NARROW, "float32")
_AGAIN = "download or export it again"


@frozen
class File:
    """`name` is for errors. `beside` finds `ITSELF`, or external data by its path from that."""

    name: str
    model: onnx.ModelProto
    beside: Callable[[str], Path]

    def content(self) -> str:
        """A digest of the file and its external data."""
        digests = [blake3().update_mmap(self.beside(name)).hexdigest() for name in (ITSELF, *self.external())]
        return blake3(" ".join(digests).encode()).hexdigest()

    def tensors(self) -> dict[str, TensorProto]:
        """The initializers, and the tensors of Constant nodes, by the names that nodes read them by."""
        every = [*graphs(self.model.graph)]
        found = {tensor.name: tensor for graph in every for tensor in graph.initializer}
        nodes = [node for graph in every for node in graph.node if node.op_type == "Constant" and node.output]
        return found | {node.output[0]: at.t for node in nodes for at in node.attribute if at.name == "value"}

    def inputs(self) -> list[onnx.ValueInfoProto]:
        """One with an initializer is a weight."""
        graph = self.model.graph
        stored = {
            each.name for each in (*graph.initializer, *(each.values for each in graph.sparse_initializer))
        }
        return [each for each in graph.input if each.name not in stored]

    def external(self) -> list[str]:
        """The other files that it needs."""
        return [name for name in self.locations() if name != ITSELF]

    def locations(self) -> list[str]:
        return sorted({self._location(each) for each in self.every_tensor() if uses_external_data(each)})

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        with prefixed(f"{self.name}: the tensor {tensor.name} is damaged", (ValueError, TypeError, KeyError)):
            if uses_external_data(tensor):
                data = self._read(tensor)
                if tensor.data_type in PLAIN_TYPES:
                    return data.view(PLAIN_TYPES[tensor.data_type]).reshape(tensor.dims)
                tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return numpy_helper.to_array(tensor)

    def every_tensor(self) -> Iterator[TensorProto]:
        every = [*graphs(self.model.graph)]
        for graph in every:
            yield from graph.initializer
            yield from (part for each in graph.sparse_initializer for part in (each.values, each.indices))
        for body in *every, *self.model.functions:
            yield from (each.t for node in body.node for each in node.attribute if each.HasField("t"))

    def _location(self, tensor: TensorProto) -> str:
        given = next((each.value for each in tensor.external_data if each.key == "location"), "")
        location = posixpath.normpath(given)
        if location.split("/")[0] in ("", ".", "..") or "\0" in location:
            raise BuildError(
                f"{self.name}: the data of {tensor.name} are said to be in {given!r}, which is not a file "
                "in the model's folder; save the model again with its data beside it"
            )
        return location

    def _read(self, tensor: TensorProto) -> NDArray[np.uint8]:
        file, where = self.beside(self._location(tensor)), ExternalDataInfo(tensor)
        start, size = where.offset or 0, file.stat().st_size
        whole = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        length = whole if where.length is None else where.length
        if not 0 <= start <= start + length <= size:
            raise BuildError(f"{file} is truncated: it lacks the data of {tensor.name}; {_AGAIN}")
        return np.fromfile(file, np.uint8, length, offset=start)


def read(path: Path, name: str, beside: Callable[[str], Path]) -> File:
    if path.stat().st_size > MAX_BYTES:
        raise BuildError(f"{name} is larger than ONNX's limit of 2 GiB; export it with external data")
    refuse_lfs_pointer(path, name, "the model")
    try:
        model = onnx.load_model_from_string(without_values(path))
    except (DecodeError, *DAMAGE):
        model = onnx.ModelProto()
    if not model.graph.output:
        raise BuildError(f"{name} is not an ONNX model, or is truncated; {_AGAIN}")
    return File(name, model, lambda location: path if location == ITSELF else beside(location))


def opset(model: onnx.ModelProto) -> int:
    version = max((each.version for each in model.opset_import if each.domain in STANDARD), default=0)
    newest = onnx.defs.onnx_opset_version()
    if not FIRST_OPSET <= version <= newest:
        remedy = "upgrade the onnx package, or export it again" if version > newest else "export it again"
        raise BuildError(f"it has opset {version}, and {FIRST_OPSET} to {newest} are supported; {remedy}")
    return int(version)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and all those inside its nodes."""
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from graphs(branch)


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def declared_sizes(value: onnx.ValueInfoProto) -> list[int | None]:
    """None is a free dimension."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def type_of(code: int) -> str:
    """Narrower floats are widened, as the compiler chooses the precisions."""
    name: str = TensorProto.DataType.Name(code).lower()
    if name not in TYPES and code not in FLOATS:
        kind = ", which quantised models use," if name.startswith(("float", "int", "uint")) else ""
        raise ValueError(f"the type {name}{kind} is not supported")
    return FLOATS.get(code, name)
