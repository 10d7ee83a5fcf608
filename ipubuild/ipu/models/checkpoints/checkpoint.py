"""Finds and reads the tensors of a safetensors checkpoint."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen
from blake3 import blake3
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.models.checkpoints import layout
from ipubuild.ipu.models.checkpoints.sections import FLOATS, LOGITS, entries, is_of, label

_CHUNK = 1 << 20
_TOWER_PREFIXES = ("siglip.", "vision_model.", "text_model.", "vit.")


@frozen
class Stored:
    file: Path
    key: str
    dtype: str
    shape: ir.Shape
    start: int
    stop: int

    @property
    def readable(self) -> bool:
        return self.dtype in FLOATS

    @property
    def section(self) -> str:
        """Its name among the engine's `Sections` of its file."""
        return f"{self.start} {self.stop} {label(self.dtype, self.shape)}"

    def read(self) -> memoryview:
        """numpy asks for huge pages, which take fewer faults to fill than those of a `bytes`."""
        return np.fromfile(self.file, np.uint8, self.stop - self.start, offset=self.start).data

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            for at in range(self.start, self.stop, _CHUNK):
                yield stream.read(min(_CHUNK, self.stop - at))

    def digest(self, chunks: Iterable[bytes | memoryview]) -> str:
        """Identifies a tensor wherever it is saved."""
        hasher = blake3(label(self.dtype, self.shape).encode())
        for chunk in chunks:
            hasher.update(chunk)
        return hasher.hexdigest()

    def decode(self, data: memoryview) -> NDArray[Any]:
        values = np.frombuffer(data, FLOATS[self.dtype][1]).reshape(self.shape)
        return np.asarray(values.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else values


def tensors(folder: Path, part: str | None = None, only: Container[str] | None = None) -> dict[str, Stored]:
    """The folder's tensors by name. With `part`, just that tower's, without a whole model's prefix."""
    found: dict[str, Stored] = {}
    for file in (folder / name for name in layout.require_tensors(folder)):
        for key, *where in _listed(file):
            name = _without_prefix(key) if part else key
            if (only is not None and name not in only) or not is_of(part, key):
                continue
            if name in found:
                raise BuildError(f"{name} is in {found[name].file} and again in {file.name}; keep one")
            found[name] = Stored(file, key, *where)
    return dict(sorted(found.items()))


def weights(folder: Path, part: str | None = None) -> dict[str, Stored]:
    """Those of `tensors` that are floats. It refuses a checkpoint that is quantised."""
    stored = tensors(folder, part)
    for name, tensor in stored.items():
        if name.endswith("weight") and not tensor.readable:
            raise BuildError(f"{tensor.key} in {tensor.file} is {tensor.dtype}; use F32, F16 or BF16 weights")
    return {name: tensor for name, tensor in stored.items() if tensor.readable}


def logits(folder: Path) -> dict[str, float]:
    """The scale and bias that turn the cosine of two towers' embeddings into a logit, if they were saved."""
    found = {}
    for name, tensor in tensors(folder).items():
        if (name := _without_prefix(name)) in LOGITS:
            values = tensor.decode(tensor.read()) if tensor.readable else np.zeros(0)
            if values.size != 1 or not np.isfinite(values).all():
                raise BuildError(f"{tensor.key} in {tensor.file} must be one finite floating-point number")
            found[name] = float(values.item())
    return found


def _without_prefix(key: str) -> str:
    for prefix in _TOWER_PREFIXES:
        key = key.removeprefix(prefix)
    return key


def _listed(file: Path) -> list[tuple[Any, ...]]:
    try:
        layout.refuse_lfs_pointer(file, str(file), "the weights")
        safe_open(file, "numpy")  # It checks the header, but does not say where a tensor lies.
        return list(entries(file))
    except OSError as error:
        raise BuildError(f"{file} cannot be read ({error.strerror}); download or copy it again") from None
    except SafetensorError as error:
        raise BuildError(f"{file} is truncated or damaged ({error}); download or copy it again") from None
