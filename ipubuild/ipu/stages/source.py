"""Identifies a checkpoint's weights, by a digest of each tensor.

The input `room` holds nothing. It makes a stage wait for the check that the model may fit.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attrs import frozen

from ipubuild.core.declare.results import progress
from ipubuild.ipu.models.checkpoints import checkpoint, hub
from ipubuild.ipu.models.checkpoints.weights import Digested, Identity, digest_of

_THREADS = 2
Shards = dict[str, dict[str, str]]  # The digests that keyed a folder's files, by file and then by section.


@frozen
class Tensors:
    shapes: dict[str, tuple[int, ...]]
    tensors: dict[str, Identity]
    digest: str


def of_hub(
    model: str, commit: str, folders: dict[str, Path], part: str | None = None, room: None = None
) -> Tensors:
    return of_folder(hub.Snapshot(folders["cache"], model, commit, progress).with_tensors(), part)


def of_folder(
    folder: Path, part: str | None = None, shards: Shards | None = None, room: None = None
) -> Tensors:
    """With no `part`, they are a user's own graph's, under the names that they were saved with."""

    def digest_of_tensor(tensor: checkpoint.Stored) -> str:
        return (shards or {}).get(tensor.file.name, {}).get(tensor.section) or tensor.digest(tensor.chunks())

    stored = checkpoint.weights(folder, part)
    identities: dict[str, Identity] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for name, digest in zip(stored, pool.map(digest_of_tensor, stored.values()), strict=True):
            identities[name] = Digested(digest)
            progress(len(identities), len(stored), "tensors")
    return Tensors({name: tensor.shape for name, tensor in stored.items()}, identities, digest_of(identities))
