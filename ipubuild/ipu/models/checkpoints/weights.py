"""Reads the tensors that the source stage identified, and checks that they are still those."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from attrs import astuple, frozen
from blake3 import blake3
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.checkpoints import checkpoint, hub
from ipubuild.ipu.models.checkpoints.seeded import Seeded


@frozen
class Digested:
    digest: str


Identity = Digested | Seeded
Location = dict[str, Any]
"""Where a checkpoint is: a `folder`, or a hub's `model`, `commit` and `cache`. A tower has its `part`."""
Read = Callable[[ir.Tensor], NDArray[Any]]
Reader = Callable[[Mapping[str, Identity], Location, hub.Progress], Read]
"""`reader` below, or its like for another kind of file."""


def digest_of(identities: Mapping[str, Identity]) -> str:
    """One for all the weights, wherever they are saved."""
    described = [(name, astuple(identities[name])) for name in sorted(identities)]
    return blake3(json.dumps(described).encode()).hexdigest()


def finite(tensor: NDArray[Any], named: str) -> NDArray[Any]:
    if not np.isfinite(tensor).all():
        raise BuildError(f"{named} holds a NaN or an infinity; use a checkpoint saved before it diverged")
    return tensor


def snapshot(location: Location, progress: hub.Progress) -> hub.Snapshot:
    return hub.Snapshot(Path(location["cache"]), location["model"], location["commit"], progress)


def reader(identities: Mapping[str, Identity], location: Location, progress: hub.Progress) -> Read:
    """The `read` function that the reference and the weight packer take. Seeded weights have no location."""
    stored = {}
    if location:
        is_local = "folder" in location
        folder = Path(location["folder"]) if is_local else snapshot(location, progress).with_tensors()
        stored = checkpoint.tensors(folder, location.get("part"), identities)
        if gone := identities.keys() - stored.keys():
            raise BuildError(f"{min(gone)} left {folder} since it was read; build again")

    def read(tensor: ir.Tensor) -> NDArray[Any]:
        identity = identities[tensor.name]
        whole = identity.load() if isinstance(identity, Seeded) else _checked(stored[tensor.name], identity)
        return whole[slice(*tensor.rows)] if tensor.rows else whole

    return read


def _checked(stored: checkpoint.Stored, identity: Digested) -> NDArray[Any]:
    data, named = stored.read(), f"{stored.key} in {stored.file}"
    if not stored.readable or stored.digest([data]) != identity.digest:
        raise BuildError(f"{named} changed since it was read; build again, or download it afresh")
    return finite(stored.decode(data), named)
