"""The weights stage: tensors to matrices in panel order. It knows no grid, tile or address."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.formats import DTYPES, LARGEST_FP16, PANEL_BYTES, Precision, to_f143, to_panels
from ipubuild.ipu.compiler.graph.ir import Operation, Parameter, Tensor

Read = Callable[[Tensor], NDArray[Any]]
Fold = Callable[[Sequence[Operation], Read], NDArray[Any]]


@frozen
class Home:
    """A matrix for the last of `nodes`, which is made from the others. Rows past its own are zero."""

    nodes: tuple[Operation, ...]
    shape: tuple[int, int]
    precision: Precision
    scale: int

    @property
    def is_plain(self) -> bool:
        """Whether it is a parameter, with nothing to compute."""
        return isinstance(self.nodes[-1], Parameter)

    def tensors(self) -> list[Tensor]:
        return [tensor for node in self.nodes if isinstance(node, Parameter) for tensor in node.sources[0]]


@frozen
class WeightSet:
    homes: tuple[Home, ...]

    def tensors(self) -> list[Tensor]:
        return [tensor for home in self.homes for tensor in home.tensors()]


def pack(weights: WeightSet, read: Read, fold: Fold | None = None) -> bytes:
    """`fold` computes the homes that are not plain."""
    read = _once(read, weights.tensors())
    return b"".join([_packed(home, read, fold).data for home in weights.homes])


def _once(read: Read, tensors: Sequence[Tensor]) -> Read:
    """Keeps a tensor until the last of its places in `tensors`. A matrix may also be part of a bias."""
    left, kept = Counter(tensors), dict[Tensor, NDArray[Any]]()

    def cached(tensor: Tensor) -> NDArray[Any]:
        if tensor not in kept:
            kept[tensor] = read(tensor)
        left[tensor] -= 1
        return kept[tensor] if left[tensor] else kept.pop(tensor)

    return cached


def _packed(home: Home, read: Read, fold: Fold | None) -> NDArray[Any]:
    if home.is_plain:
        parts = [_encode(f"The tensor {tensor.name}", read(tensor), home) for tensor in home.tensors()]
    else:
        assert fold
        parts = [_encode_folded(fold(home.nodes, read), home)]
    if padding := math.prod(home.shape) - sum(part.size for part in parts):
        parts.append(np.zeros(padding, parts[0].dtype))
    matrix = (np.concatenate(parts, axis=None) if parts[1:] else parts[0].ravel()).reshape(home.shape)
    return np.ascontiguousarray(to_panels(matrix).view(f"V{PANEL_BYTES}"))  # A panel's row moves at once.


def _encode(what: str, values: NDArray[Any], home: Home) -> NDArray[Any]:
    if home.precision == "fp8":
        return to_f143(values, home.scale)
    with np.errstate(over="ignore"):
        stored = values.astype(DTYPES[home.precision], copy=False)
    may_overflow = home.precision == "fp16" and max(values.max(), -values.min()) > LARGEST_FP16
    if may_overflow and (np.isinf(stored) & np.isfinite(values)).any():
        raise BuildError(f"{what} has a value that FP16 cannot hold (the largest is 65504).")
    return stored


def _encode_folded(values: NDArray[Any], home: Home) -> NDArray[Any]:
    """An infinity is kept outside FP8, where it may be meant as a mask."""
    name = home.nodes[-1].name.partition("~")[0]
    if np.isnan(values).any() or (home.precision == "fp8" and np.isinf(values).any()):
        raise BuildError(f"{name}, which is computed from the weights, is not finite.")
    return _encode(name, values, home)
