"""Modelled cycles of one call on one tile. Sizes may be integers or arrays."""

from typing import Any

import numpy as np

from ipubuild.target.calls import Kernel
from ipubuild.target.chip import INTERLEAVED, Ints, ceil_div, round_up
from ipubuild.target.formats import Precision, panel_width


def gemm(rows: Any, columns: Any, inner: Any, precision: Precision, interleaved: Any = True) -> Any:
    panels = ceil_div(inner, panel_width(precision)) * ceil_div(columns, 16)
    return 294 + panels * (4 * rows + np.where(interleaved, 160, 266))


def partial_sum(elements: Any, partials: Any) -> Any:
    return 282 + 6 * ceil_div(elements, 48) * (11 + 2 * (partials - 1))


def cast(rows: Any, columns: Any) -> Any:
    """One row has the same order in both panel widths, so its cast is flat."""
    flat = 330 + 24 * ceil_div(round_up(columns, 32), 48)
    return np.where(rows == 1, flat, 330 + ceil_div(columns, 32) * (120 + 72 * ceil_div(rows, 6)))


def add(rows: Any, columns: Any, broadcast: Any) -> Any:
    return 504 + 18 * ceil_div(rows * columns, 24) + 234 * (rows - 1) * broadcast


def gelu(rows: Any, columns: Any) -> Any:
    return 330 + 462 * ceil_div(rows * columns, 96)


def bias_gelu(rows: Any, columns: Any) -> Any:
    return 222 + rows * (228 + 90 * ceil_div(columns, 24))


def layernorm(rows: Any, columns: Any) -> Any:
    return 132 + rows * (1395 + 18 * ceil_div(columns, 48) + 108 * ceil_div(columns, 24))


def softmax(rows: Any, columns: Any) -> Any:
    whole = 222 + 6 * ceil_div(rows, 6) * (37 + 41 * ceil_div(columns, 16))
    split = 408 + 6 * ceil_div(rows, 2) * (123 + 41 * ceil_div(columns, 48)) + 126 * ceil_div(rows, 6)
    return np.where(columns >= 128, np.minimum(whole, split), whole)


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


def of_calls(kernel: Kernel, arguments: Ints, addresses: Ints) -> Ints:
    """The cycles of each call. Kernels work on whole panels, so columns count with their padding."""
    rows, columns, third, fourth = arguments.T.astype(np.int64)
    padded = round_up(columns, 16)
    match kernel.kind:
        case "gemm":
            cycles = gemm(rows, padded, third, kernel.precision, addresses[:, 1] >= INTERLEAVED)
        case "sum":
            cycles = partial_sum(rows * padded, third)
        case "cast":
            cycles = ceil_div(cast(rows, columns) * np.where(fourth, 1055, 1000), 1000)
        case "add":
            cycles = add(rows, padded, third != 0)
        case "gelu":
            cycles = gelu(rows, padded)
        case "bias_gelu":
            cycles = bias_gelu(rows, padded)
        case "layernorm":
            cycles = layernorm(rows, padded)
        case "softmax":
            cycles = softmax(rows, round_up(columns, panel_width(kernel.precision)))
        case "merge":
            cycles = merge(rows, padded)
        case "finish":  # Priced as a cast from FP32 to FP16.
            cycles = 330 + 48 * ceil_div(rows * padded, 12)
        case "transpose":
            cycles = transpose(rows, padded)
        case "copy":
            cycles = copy(rows, columns, addresses[:, 0] | addresses[:, 1] | third | fourth)
        case "zero":  # Priced as a copy.
            cycles = copy(rows, 1, addresses[:, 0])
    return np.asarray(cycles)
