"""Finds an ONNX file again, in a folder or on the hub, for the stages that need its values."""

import posixpath
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.checkpoints import hub
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, Location, Read, finite, snapshot
from ipubuild.ipu.models.onnx.stored import DAMAGE, ITSELF, digest, plain_initializers


def found(location: Location, progress: hub.Progress) -> tuple[Path, str, Callable[[str], Path]]:
    """The file, its name, and what finds its external data.

    `location` has the file's name as `onnx`, and its folder or its hub repository.
    """
    name, is_local = location["onnx"], "folder" in location
    find = Path(location["folder"]).joinpath if is_local else snapshot(location, progress).with_file
    return find(name), name, lambda beside: find(posixpath.normpath(posixpath.join(name, "..", beside)))


def reader(identities: Mapping[str, Identity], location: Location, progress: hub.Progress) -> Read:
    """As the reader of checkpoints, it checks that each tensor is the one that the source stage saw."""
    path, name, beside = found(location, progress)
    changed = f"{name} changed since it was read; build again"
    with prefixed(changed, DAMAGE):
        plain = plain_initializers(path)

    @cache
    def others() -> Callable[[str], NDArray[Any]]:
        """Reads a tensor that is in a node or a branch, is sparse, or has another encoding."""
        from ipubuild.ipu.models.onnx.file import read
        from ipubuild.ipu.models.onnx.tidying import tidied

        tensors = (file := tidied(read(path, name, beside))).tensors()
        return lambda name: file.array(tensors[name])

    def stored(name: str) -> NDArray[Any]:
        with prefixed(changed, DAMAGE):
            if not (where := plain.get(name)):
                return others()(name)
            return where.read(path if where.location == ITSELF else beside(where.location))

    def load(tensor: ir.Tensor) -> NDArray[Any]:
        array, named = stored(tensor.name), f"{tensor.name} in {name}"
        if Digested(digest(array)) != identities[tensor.name]:
            raise BuildError(f"{named} changed since it was read; build again")
        return finite(array if array.dtype.kind == "f" else array.astype("float32"), named)

    return load
