"""The interface of the tile kernels.

A call has up to four operand addresses, results last, and four integer arguments:

    kind        operands                            arguments
    gemm        left, right, out                    rows, columns, inner, scale
    sum         partials, out                       rows, columns, partials
    cast        x, out                              rows, columns, scale, 1 if in place
    add         x, y, out                           rows, columns, 1 if y is one row
    gelu        x, out                              rows, columns
    bias_gelu   x, bias, out                        rows, columns
    layernorm   x, gain, bias, out                  rows, columns, epsilon as FP32 bits
    softmax     x, out, statistics                  rows, columns, multiplier as FP32 bits, scale
    merge       block, statistics, state, new state rows, columns, 1 if there is no state yet
    finish      state, out                          rows, columns
    transpose   x, out                              rows, columns
    copy        x, out                              bytes, rows, x's stride, out's stride
    zero        out                                 bytes
"""

from typing import Literal

from attrs import frozen

from ipubuild.target.chip import Ints, round_up
from ipubuild.target.formats import Precision, matrix_bytes

Kind = Literal[
    "gemm", "sum", "cast", "add", "gelu", "bias_gelu", "layernorm", "softmax", "merge", "finish", "transpose",
    "copy", "zero",
]  # fmt: skip
ARGUMENTS = OPERANDS = 4
KERNEL_MEMORY = 16 << 20  # What the WebAssembly kernels get for their stack and constants, below the tiles.


@frozen
class Kernel:
    """One specialisation. `precision` is that of a GEMM's operands or a softmax's result."""

    kind: Kind
    precision: Precision = "fp16"
    exact: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}{'_exact' if self.exact else ''}{'_fp8' if self.precision == 'fp8' else ''}"

    @property
    def results(self) -> int:
        return 2 if self.kind == "softmax" else 1


def extents(kernel: Kernel, arguments: Ints) -> list[Ints]:
    """How many bytes each operand spans, for each row of `arguments`."""
    rows, columns, third, fourth = arguments.T.astype("int64")
    whole, row = matrix_bytes(rows, columns, "fp16"), round_up(2 * columns, 32)
    statistics = matrix_bytes(rows, 0 * rows + 2, "fp32")
    state = 2 * whole + statistics
    match kernel.kind:
        case "gemm":
            left, right = (matrix_bytes(n, third, kernel.precision) for n in (rows, round_up(columns, 16)))
            return [left, right, whole]
        case "sum":
            return [third * whole, whole]
        case "cast":
            return [whole, matrix_bytes(rows, columns, "fp8")]
        case "add":
            return [whole, row + (third == 0) * (whole - row), whole]
        case "gelu":
            return [whole, whole]
        case "bias_gelu":
            return [whole, row, whole]
        case "layernorm":
            return [whole, row, row, whole]
        case "softmax":
            return [whole, matrix_bytes(rows, columns, kernel.precision), statistics]
        case "merge":
            return [whole, statistics, (third == 0) * state, state]
        case "finish":
            return [state, whole]
        case "transpose":
            return [whole, matrix_bytes(columns, rows, "fp16")]
        case "copy":
            size, count = rows, columns
            return [(count - 1) * stride + size for stride in (third, fourth)]
        case "zero":
            return [rows]
