"""Finds an ONNX file again, in a folder or on the hub, for the stages that need its values."""

import posixpath
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.checkpoints import hub
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, Location, Read, finite, snapshot
from ipubuild.ipu.models.onnx.file import File, digest, read
from ipubuild.ipu.models.onnx.index import initializers
from ipubuild.ipu.models.onnx.tidying import tidied


def opened(location: Location, progress: hub.Progress) -> File:
    """`location` has the file's name as `onnx`, and its folder or its hub repository."""
    return read(*_found(location, progress))


def reader(identities: Mapping[str, Identity], location: Location, progress: hub.Progress) -> Read:
    """As the reader of checkpoints, it checks that each tensor is the one that the source stage saw."""
    path, name, beside = _found(location, progress)
    changed = f"{name} changed since it was read; build again"
    with prefixed(changed, (ValueError, LookupError, TypeError)):
        encoded, file = initializers(path), File(name, ModelProto(), beside)
    others = cache(lambda: tidied(read(path, name, beside)).tensors())  # In nodes and branches, or sparse.

    def stored(name: str) -> TensorProto:
        with prefixed(changed, (DecodeError, KeyError)):
            return TensorProto.FromString(encoded[name]) if name in encoded else others()[name]

    def load(tensor: ir.Tensor) -> NDArray[Any]:
        array, named = file.array(stored(tensor.name)), f"{tensor.name} in {name}"
        if Digested(digest(array)) != identities[tensor.name]:
            raise BuildError(f"{named} changed since it was read; build again")
        return finite(array if array.dtype.kind == "f" else array.astype("float32"), named)

    return load


def _found(location: Location, progress: hub.Progress) -> tuple[Path, str, Callable[[str], Path]]:
    name, is_local = location["onnx"], "folder" in location
    find = Path(location["folder"]).joinpath if is_local else snapshot(location, progress).with_file
    return find(name), name, lambda beside: find(posixpath.join(posixpath.dirname(name), beside))
