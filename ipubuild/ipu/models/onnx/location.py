"""Finds an ONNX file again, in a folder or on the hub, for the stages that need its values."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.checkpoints import hub
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, Location, Read, finite, snapshot
from ipubuild.ipu.models.onnx.file import File, digest, read
from ipubuild.ipu.models.onnx.tidying import tidied


def opened(location: Location, progress: hub.Progress) -> File:
    """`location` has the file's name as `onnx`, and its folder or its hub repository."""
    name, is_local = location["onnx"], "folder" in location
    find = Path(location["folder"]).joinpath if is_local else snapshot(location, progress).with_file
    return read(find(name), name, lambda beside: find(posixpath.join(posixpath.dirname(name), beside)))


def reader(identities: Mapping[str, Identity], location: Location, progress: hub.Progress) -> Read:
    """As the reader of checkpoints, it checks that each tensor is the one that the source stage saw."""
    file = tidied(opened(location, progress))
    tensors = file.tensors()

    def load(tensor: ir.Tensor) -> NDArray[Any]:
        named = f"{tensor.name} in {file.name}"
        array = file.array(tensors[tensor.name]) if tensor.name in tensors else None
        if array is None or Digested(digest(array)) != identities[tensor.name]:
            raise BuildError(f"{named} changed since it was read; build again")
        return finite(array if array.dtype.kind == "f" else array.astype("float32"), named)

    return load
