"""Number formats, and the panel order in which every matrix is stored."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ipubuild.ipu.chip.chip import Count, round_up

Precision = Literal["fp8", "fp16", "fp32"]
BYTES: dict[Precision, int] = {"fp8": 1, "fp16": 2, "fp32": 4}
DTYPES: dict[Precision, str] = {"fp16": "<f2", "fp32": "<f4"}
PANEL_BYTES = 32
LARGEST_FP16 = 65504
SCALES = range(-16, 16)
_INFINITY = 0x7F80  # The top half of an FP32 one. Those above it are NaN.
_RUN = 1 << 16  # Values converted at a time, so that temporaries stay in the cache.


def panel_width(precision: Precision) -> int:
    return PANEL_BYTES // BYTES[precision]


def matrix_bytes(rows: Count, columns: Count, precision: Precision) -> Count:
    return rows * round_up(columns * BYTES[precision], PANEL_BYTES)


def fits_fp16(values: NDArray[Any]) -> bool:
    """Whether the largest magnitude is zero, or one of FP16's normal numbers."""
    largest = max(float(values.max()), -float(values.min()))
    return largest == 0 or 2**-14 <= largest <= LARGEST_FP16


def to_panels(matrix: NDArray[Any]) -> NDArray[Any]:
    """Reorders to [panel, row, column in the panel], a panel being 32 bytes wide. Padding is zero."""
    width = PANEL_BYTES // matrix.itemsize
    if padding := -matrix.shape[1] % width:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    return matrix.reshape(len(matrix), -1, width).transpose(1, 0, 2)


def from_panels(stored: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    panels = stored.reshape(-1, rows, PANEL_BYTES // stored.itemsize)
    return panels.transpose(1, 0, 2).reshape(rows, -1)[:, :columns]


def to_f143(values: NDArray[Any], scale: int) -> NDArray[np.uint8]:
    """The codes nearest to `values` / 2^scale, ties to even, saturating."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32).reshape(-1)
    codes = np.empty(bits.shape, np.uint8)
    for at in range(0, len(bits), _RUN):
        run = bits[at : at + _RUN]
        # F143 has three mantissa bits: the top half, with one bit for "more below", decides the rounding.
        top = (run >> 16).astype(np.uint16) | (run.astype(np.uint16) != 0)
        _f143_codes(scale).take(top, out=codes[at : at + _RUN], mode="wrap")
    return codes.reshape(values.shape)


@functools.cache
def _f143_codes(scale: int) -> NDArray[np.uint8]:
    """By the top half of an FP32. Importing ml_dtypes for this would take longer than packing six layers."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    levels = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 11 + scale)
    ties = ((levels[:-1] + levels[1:]) / 2).astype(np.float32).view(np.uint32) >> 16
    firsts = ties + np.arange(1, 128) % 2  # An odd code starts just past its tie.
    counts = np.diff(firsts, prepend=0, append=[_INFINITY + 1, 1 << 15])
    positive = np.arange(129, dtype=np.uint8).repeat(counts)  # The code 128 is NaN.
    return np.concatenate([positive, np.where(positive, positive | 128, 0)])
