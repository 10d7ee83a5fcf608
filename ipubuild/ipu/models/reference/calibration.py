"""Chooses each FP8 scale by the error that rounding both operands would add to its matrix product."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.compiler.graph import ir
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.models.reference.fp32 import Array, Read, evaluate

SCALES = range(-16, 16)
_LARGEST, _LEAST_NORMAL = 240, 2**-7
_EXPONENT = 0x7F800000  # Of an FP32.
_TIE = 1.001
_RUN = 1 << 16  # Values binned at a time, so that temporaries stay in the cache.


def measure(
    graph: ir.Graph, read: Read, samples: Iterable[Mapping[str, Array]]
) -> dict[str, NDArray[np.float64]]:
    """For each site and each of `SCALES`, the product's relative RMS error over samples and iterations."""
    histograms = {site: np.zeros(2**15) for site in scaled(graph)}

    def multiply(site: str, left: Array, right: Array) -> Array:
        if site in histograms:
            histograms[site] += _histogram(left, right)
        return left @ right

    for sample in samples:
        evaluate(graph, read, sample, multiply)
    return {site: _errors(histogram) for site, histogram in histograms.items()}


def choose(errors: NDArray[np.float64]) -> int:
    """The scale with the least error on the samples and on values twice as large, as other inputs may have.

    F143 is a floating format, so several scales often tie. Then the middle one is furthest from trouble.
    """
    doubled = np.concatenate([errors[:1], errors[:-1]])
    (best,) = np.nonzero(errors + doubled <= (errors + doubled).min() * _TIE)
    return SCALES[int(best[(len(best) - 1) // 2])]


def rounded(values: Array, scale: int) -> Array:
    """What is left of `values` after a trip through F143."""
    kept: Array = np.clip(values, -_LARGEST * 2.0**scale, _LARGEST * 2.0**scale, dtype=np.float32)
    large = (kept.view(np.uint32) & _EXPONENT).view(np.float32)
    np.maximum(large, _LEAST_NORMAL * 2.0**scale, out=large)
    large *= 1.5 * 2**20  # Beside this, FP32 has room for only three bits of a value's mantissa.
    kept += large
    kept -= large
    return kept


def _histogram(left: Array, right: Array) -> NDArray[np.float64]:
    """Both operands' magnitudes, binned by their top 15 bits.

    An element's error is multiplied by a row or column of the other operand, so it counts with the energy
    of that. The total is divided by the product's energy, so that loud layers do not drown quiet ones.
    """
    left, right = map(_unrepeated, (left, right))
    if 4 * np.count_nonzero(kept := right != 0) < kept.size:  # A cache is mostly zeros, which lose nothing.
        kept = kept.any(axis=tuple(range(kept.ndim - 2)))
        inner, columns = np.flatnonzero(kept.any(axis=1)), np.flatnonzero(kept.any(axis=0))
        left, right = left[..., inner], right[..., inner[:, None], columns]
    left_energy = np.einsum("...ik,...ik->...k", left, left)[..., None, :]
    right_energy = np.einsum("...kj,...kj->...k", right, right)[..., None, :]
    signed, batch = np.zeros(2**16), range(-min(left.ndim, right.ndim), -2)
    for operand, energy in ((left, right_energy), (right.swapaxes(-1, -2), left_energy)):
        # An operand that a batch shares is binned once, with the energy of the whole batch.
        shared = tuple(axis for axis in batch if operand.shape[axis] == 1)
        runs = np.nditer(
            [operand[..., None].view("<u2")[..., 1], energy.sum(shared, np.float64, keepdims=True)],
            ["external_loop", "buffered", "zerosize_ok"],
            op_dtypes=[np.intp, np.float64],
            buffersize=_RUN,
        )
        for top_half, weights in runs:
            np.add.at(signed, top_half, weights)
    return (signed[: 2**15] + signed[2**15 :]) / (float((left_energy * right_energy).sum()) or 1)


def _unrepeated(matrices: Array) -> Array:
    """Undoes a broadcast along the batch."""
    return matrices[tuple(slice(None if stride else 1) for stride in matrices.strides[:-2])]


def _errors(histogram: NDArray[np.float64]) -> NDArray[np.float64]:
    (bins,) = np.nonzero(histogram)
    magnitudes = (bins.astype(np.int32) << 16 | 0x8000).view(np.float32)
    lost = np.array([rounded(magnitudes, scale) - magnitudes for scale in SCALES], np.float64)
    energy = np.square(magnitudes, dtype=np.float64) @ histogram[bins] / 2
    return np.sqrt(np.square(lost) @ histogram[bins] / (energy or 1))
