"""Finds where the values of a file's weights lie, so that they are read only when they are wanted.

Protobuf's parser would copy them all, and importing onnx takes longer than packing several layers.
Damage raises one of `DAMAGE`.
"""

import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from blake3 import blake3
from numpy.typing import NDArray

from ipubuild.ipu.models.checkpoints.protobuf import encoded, entries, fields

DAMAGE = (ValueError, LookupError, TypeError)
ITSELF = "ipubuild.itself"  # As a location of external data, it stands for the model's own file.
PLAIN_TYPES = {1: "<f4", 10: "<f2", 11: "<f8"}  # The floats that numpy has, by their codes.
_LARGE = 4096  # Bytes. ONNX Runtime needs those tensors inside the model that decide a shape.

# The numbers of fields in onnx.proto: of a model, a graph, a tensor, and an entry of its external data.
_GRAPH = 7
_INITIALIZER = 5
_DIMS, _TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _IS_EXTERNAL = 1, 2, 8, 9, 13, 14
_KEY, _VALUE = 1, 2


@frozen
class Plain:
    """A tensor whose values lie in a file as numpy has them."""

    location: str
    offset: int
    type: str
    shape: tuple[int, ...]

    def read(self, file: Path) -> NDArray[Any]:
        return np.fromfile(file, self.type, math.prod(self.shape), offset=self.offset).reshape(self.shape)


def plain_initializers(path: Path) -> dict[str, Plain]:
    """Those of the main graph that are plain, by name."""
    data = _mapped(path)
    tensors = (
        each for graph in _parts(data, slice(None), _GRAPH) for each in _parts(data, graph, _INITIALIZER)
    )
    return dict(filter(None, (_plain(data, tensor) for tensor in tensors)))


def without_values(path: Path) -> bytes:
    """The encoded model, in which each large tensor of floats has become external data in `ITSELF`."""
    data = _mapped(path)

    def replacing(message: slice, wanted: int, replace: Callable[[slice], bytes]) -> bytes:
        return b"".join(
            encoded(field, replace(value)) if field == wanted and isinstance(value, slice) else data[whole]
            for field, value, whole in entries(data, message)
        )

    def initializer(tensor: slice) -> bytes:
        raw, found = _parts(data, tensor, _RAW_DATA), _plain(data, tensor)
        if not (found and found[1].location == ITSELF and raw and len(data[raw[-1]]) >= _LARGE):
            return bytes(data[tensor])
        where = {"location": ITSELF, "offset": raw[-1].start, "length": len(data[raw[-1]])}
        pairs = [encoded(_KEY, key.encode()) + encoded(_VALUE, str(where[key]).encode()) for key in where]
        rest = [data[whole] for field, _, whole in entries(data, tensor) if field != _RAW_DATA]
        return b"".join([*rest, *(encoded(_EXTERNAL_DATA, pair) for pair in pairs), encoded(_IS_EXTERNAL, 1)])

    return replacing(slice(None), _GRAPH, lambda graph: replacing(graph, _INITIALIZER, initializer))


def digest(array: NDArray[Any]) -> str:
    """Identifies a tensor wherever it is saved."""
    hasher = blake3(f"{array.dtype.name} {array.shape}".encode())
    return hasher.update(np.ravel(array).view(np.uint8).data).hexdigest()


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def _parts(data: memoryview, message: slice, wanted: int) -> list[slice]:
    return [
        value for field, value, _ in entries(data, message) if field == wanted and isinstance(value, slice)
    ]


def _plain(data: memoryview, tensor: slice) -> tuple[str, Plain] | None:
    found = fields(data, tensor)
    code, shape = found[_TYPE][-1] if found[_TYPE] else 0, tuple(found[_DIMS])
    if not (found[_NAME] and all(isinstance(each, int) for each in (code, *shape)) and code in PLAIN_TYPES):
        return None
    name = str(found[_NAME][-1], "utf-8", "replace")
    if found[_IS_EXTERNAL][-1:] == [1]:
        pairs = [fields(pair) for pair in found[_EXTERNAL_DATA]]
        where = {b"".join(pair[_KEY]): b"".join(pair[_VALUE]) for pair in pairs}
        location, offset = where.get(b"location", b"").decode(errors="replace"), where.get(b"offset", b"0")
        return (name, Plain(location, int(offset), PLAIN_TYPES[code], shape)) if offset.isdigit() else None
    raw = _parts(data, tensor, _RAW_DATA)
    return (name, Plain(ITSELF, raw[-1].start, PLAIN_TYPES[code], shape)) if raw else None
