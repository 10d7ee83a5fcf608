"""Identifies a checkpoint: what its configuration says, and a digest of each tensor."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.engine.declare.results import progress
from ipubuild.errors import BuildError
from ipubuild.models.architectures import description
from ipubuild.models.checkpoints import checkpoint, hub, layout
from ipubuild.models.checkpoints.weights import Digested, Identity, digest_of

_THREADS = 2


@frozen
class Tensors:
    shapes: dict[str, tuple[int, ...]]
    tensors: dict[str, Identity]
    digest: str


@frozen
class Source:
    shapes: dict[str, tuple[int, ...]]
    tensors: dict[str, Identity]
    digest: str
    architecture: str
    sizes: dict[str, Any]
    preparation: dict[str, Any]


def of_hub(model: str, commit: str, folders: dict[str, Path]) -> Source:
    snapshot = hub.Snapshot(folders["cache"], model, commit, progress)
    description.describe(snapshot.with_configs())  # Refuse before the long download.
    return of_folder(snapshot.with_tensors())


def of_folder(folder: Path) -> Source:
    layout.require_tensors(folder)
    described = description.describe(folder)
    found = _identify(checkpoint.tensors(folder))
    return Source(
        found.shapes,
        found.tensors,
        found.digest,
        described.architecture,
        described.sizes,
        described.preparation.as_json(),
    )


def of_weights(folder: Path) -> Tensors:
    """The tensors of a user's own graph, under the names that they were saved with."""
    return _identify(checkpoint.tensors(folder, tower=False))


def _identify(stored: dict[str, checkpoint.Stored]) -> Tensors:
    for name, tensor in stored.items():
        if name.endswith("weight") and not tensor.readable:
            raise BuildError(f"{tensor.key} in {tensor.file} is {tensor.dtype}; use F32, F16 or BF16 weights")
    floats = {name: tensor for name, tensor in stored.items() if tensor.readable}
    identities: dict[str, Identity] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(lambda tensor: tensor.digest(tensor.chunks()), floats.values())
        for name, digest in zip(floats, digests, strict=True):
            identities[name] = Digested(digest)
            progress(len(identities), len(floats), "tensors")
    return Tensors({name: tensor.shape for name, tensor in floats.items()}, identities, digest_of(identities))
