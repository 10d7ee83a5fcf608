"""Identifies a checkpoint: what its configuration says, and a digest of each tensor.

The input `room` holds nothing. It makes a stage wait for the check that the model may fit.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from attrs import frozen

from ipubuild.core.declare.results import progress, warn
from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.architectures import description
from ipubuild.ipu.models.checkpoints import checkpoint, hub, layout
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, digest_of

_THREADS = 2
Shards = dict[str, dict[str, str]]  # The digests that keyed a folder's files, by file and then by section.


@frozen
class Tensors:
    shapes: dict[str, tuple[int, ...]]
    tensors: dict[str, Identity]
    digest: str


@frozen
class Source(Tensors):
    architecture: str
    sizes: dict[str, Any]
    preparation: dict[str, Any]


def of_folder(folder: Path, part: str = "vision", shards: Shards | None = None, room: None = None) -> Source:
    if layout.ADAPTER not in layout.require_tensors(folder) and (folder / layout.ADAPTER).exists():
        warn(f"the checkpoint's {layout.ADAPTER} is not used. Merge the adapter into the weights.")
    return of_tower(folder, part, description.describe(folder, part), shards)


def of_hub_weights(model: str, commit: str, folders: dict[str, Path], room: None = None) -> Tensors:
    return of_weights(hub.Snapshot(folders["cache"], model, commit, progress).with_tensors())


def of_weights(folder: Path, shards: Shards | None = None, room: None = None) -> Tensors:
    """The tensors of a user's own graph, under the names that they were saved with."""
    return _identify(checkpoint.tensors(folder), shards or {})


def of_tower(folder: Path, part: str, described: description.Description, shards: Shards | None) -> Source:
    found = _identify(checkpoint.tensors(folder, part), shards or {})
    preparation = described.preparation.as_json() | (checkpoint.logits(folder) if part == "text" else {})
    return Source(
        found.shapes, found.tensors, found.digest, described.architecture, described.sizes, preparation
    )


def _identify(stored: dict[str, checkpoint.Stored], shards: Shards) -> Tensors:
    def digest_of_tensor(tensor: checkpoint.Stored) -> str:
        return shards.get(tensor.file.name, {}).get(tensor.section) or tensor.digest(tensor.chunks())

    for name, tensor in stored.items():
        if name.endswith("weight") and not tensor.readable:
            raise BuildError(f"{tensor.key} in {tensor.file} is {tensor.dtype}; use F32, F16 or BF16 weights")
    floats = {name: tensor for name, tensor in stored.items() if tensor.readable}
    identities: dict[str, Identity] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(digest_of_tensor, floats.values())
        for name, digest in zip(floats, digests, strict=True):
            identities[name] = Digested(digest)
            progress(len(identities), len(floats), "tensors")
    return Tensors({name: tensor.shape for name, tensor in floats.items()}, identities, digest_of(identities))
