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
Reader = Callable[[Mapping[str, Identity], Location, hub.Progress], Callable[[ir.Tensor], NDArray[Any]]]
"""`reader` below, or its like for another kind of file."""


def digest_of(identities: Mapping[str, Identity]) -> str:
    """One for all the weights, wherever they are saved."""
    described = [(name, astuple(identities[name])) for name in sorted(identities)]
    return blake3(json.dumps(described).encode()).hexdigest()


@frozen
class _Checked:
    stored: checkpoint.Stored
    digest: str

    def load(self) -> NDArray[Any]:
        stored = self.stored
        data, named = stored.read(), f"{stored.key} in {stored.file}"
        if not stored.readable or stored.digest([data]) != self.digest:
            raise BuildError(f"{named} changed since it was read; build again, or download it afresh")
        return finite(stored.decode(data), named)


def finite(tensor: NDArray[Any], named: str) -> NDArray[Any]:
    if not np.isfinite(tensor).all():
        raise BuildError(f"{named} holds a NaN or an infinity; use a checkpoint saved before it diverged")
    return tensor


def reader(
    identities: Mapping[str, Identity], location: Location, progress: hub.Progress
) -> Callable[[ir.Tensor], NDArray[Any]]:
    if not location:
        return checkpoint.reader(
            {name: each for name, each in identities.items() if isinstance(each, Seeded)}
        )
    if "folder" in location:
        folder = Path(location["folder"])
    else:
        folder = hub.Snapshot(
            Path(location["cache"]), location["model"], location["commit"], progress
        ).with_tensors()
    stored = checkpoint.tensors(folder, location.get("part"))
    if gone := identities.keys() - stored.keys():
        raise BuildError(f"{min(gone)} left {folder} since it was read; build again")
    return checkpoint.reader(
        {
            name: _Checked(stored[name], each.digest)
            for name, each in identities.items()
            if isinstance(each, Digested)
        }
    )
