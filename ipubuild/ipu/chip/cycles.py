"""Modelled cycles of one call on one tile. Sizes may be integers or arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ipubuild.ipu.chip.chip import INTERLEAVED, ceil_div, round_up
from ipubuild.ipu.chip.formats import PANEL_BYTES, Precision, panel_width


def gemm(rows: Any, columns: Any, inner: Any, precision: Precision, interleaved: Any = True) -> Any:
    panels = ceil_div(inner, panel_width(precision)) * ceil_div(columns, 16)
    return 294 + panels * (4 * rows + np.where(interleaved, 160, 266))


def partial_sum(elements: Any, partials: Any) -> Any:
    return 282 + 6 * ceil_div(elements, 48) * (11 + 2 * (partials - 1))


def cast(rows: Any, columns: Any, in_place: Any = 0) -> Any:
    """One row has the same order in both panel widths, so its cast is flat."""
    flat = 330 + 24 * ceil_div(round_up(columns, 32), 48)
    apart = np.where(rows == 1, flat, 330 + ceil_div(columns, 32) * (120 + 72 * ceil_div(rows, 6)))
    return ceil_div(apart * np.where(in_place, 1055, 1000), 1000)


def narrow(elements: Any) -> Any:
    """From FP32 to FP16."""
    return 330 + 48 * ceil_div(elements, 12)


def add(rows: Any, columns: Any, broadcast: Any) -> Any:
    return 504 + 18 * ceil_div(rows * columns, 24) + 234 * (rows - 1) * broadcast


def gelu(rows: Any, columns: Any) -> Any:
    return 330 + 462 * ceil_div(rows * columns, 96)


def bias_gelu(rows: Any, columns: Any) -> Any:
    return 222 + rows * (228 + 90 * ceil_div(columns, 24))


def chain(rows: Any, columns: Any, adds: Any, gelus: Any, bias_gelus: Any, broadcasts: Any) -> Any:
    """A generated kernel: all the work of these measured ones, with only the dearest of their launches."""
    parts = [
        (adds, add(rows, columns, 0), 504),
        (gelus, gelu(rows, columns), 330),
        (bias_gelus, bias_gelu(rows, columns), 222),
    ]
    launch = np.maximum.reduce([(count > 0) * start for count, _, start in parts])
    work = sum(count * (whole - start) for count, whole, start in parts)
    return launch + work + 234 * (rows - 1) * np.maximum(0, broadcasts - bias_gelus)


def summed_chain(
    rows: Any, columns: Any, partials: Any, adds: Any, gelus: Any, bias_gelus: Any, broadcasts: Any
) -> Any:
    """A sum and a chain on its result, with only the dearer of their launches."""
    launch = chain(0, 0, adds, gelus, bias_gelus, 0)
    rest = chain(rows, columns, adds, gelus, bias_gelus, broadcasts)
    return partial_sum(rows * columns, partials) + rest - np.minimum(launch, 282)


def layernorm(rows: Any, columns: Any) -> Any:
    return 132 + rows * (1395 + 18 * ceil_div(columns, 48) + 108 * ceil_div(columns, 24))


def half_layernorm(rows: Any, columns: Any) -> Any:
    """One of two kernels that share a layernorm's work. Each has the whole launch."""
    return 132 + ceil_div(layernorm(rows, columns) - 132, 2)


def whole_softmax(rows: Any, columns: Any) -> Any:
    return 222 + 6 * ceil_div(rows, 6) * (37 + 41 * ceil_div(columns, 16))


def split_softmax(rows: Any, columns: Any) -> Any:
    """Three workers share each row."""
    work = 6 * ceil_div(rows, 2) * (123 + 41 * ceil_div(columns, 48))
    return 408 + work + 126 * ceil_div(rows, 6) + 400 * (rows - 1)


def softmax(rows: Any, columns: Any) -> Any:
    whole = whole_softmax(rows, columns)
    return np.where(columns >= 128, np.minimum(whole, split_softmax(rows, columns)), whole)


def merge(rows: Any, columns: Any) -> Any:
    """Measured for 72 values, which pad to 80. Wider rows cost in proportion, and narrower ones no less."""
    return 222 + 6 * ceil_div(rows, 6) * np.maximum(260, ceil_div(260 * columns, 80))


def transpose(rows: Any, columns: Any) -> Any:
    return 294 + 10 * round_up(rows, 16) * columns


def copy(size: Any, rows: Any, offsets: Any) -> Any:
    """`offsets` is the bitwise or of the addresses and strides, which with `size` decides the word."""
    alignment = size | offsets
    words = np.where(alignment % 8, size // 4, size // 8)
    workers = (alignment % 8 == 0) & (size >= 48)
    contiguous = np.where(workers, 246 + 12 * ceil_div(words, 6), 104 + 23 * (size // 4))
    strided = 294 + 6 * ceil_div(rows, 6) * (2 * words + 6)
    return np.where(
        alignment % 4, 112 + 129 * rows * ceil_div(size, 2), np.where(rows == 1, contiguous, strided)
    )


def clear(rows: Any, columns: Any) -> Any:
    """Clearing the padding of the last panel, priced as a strided copy of that panel."""
    return np.where(columns % 16, copy(PANEL_BYTES, rows, 0), 0)


def _gemm_at(precision: Precision) -> Callable[..., Any]:
    return lambda rows, columns, inner, right: gemm(rows, columns, inner, precision, right >= INTERLEAVED)


_PLAIN = (partial_sum, cast, narrow, add, gelu, chain, layernorm, softmax, merge, transpose, copy, clear)
# What a kernel's description may call. Packages hold these names.
BY_NAME: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (*_PLAIN, summed_chain, half_layernorm)},
    "gemm_fp16": _gemm_at("fp16"),
    "gemm_fp8": _gemm_at("fp8"),
}
