"""The built-in kernels. A new operator may also describe one in its own file."""

import re
from collections.abc import Collection, Iterable, Sequence

from attrs import evolve

from ipubuild.ipu.chip.calls import COLUMN, DOWN, MATRIX, PARTIALS, ROW, SIZES, TILED, Kernel, Source
from ipubuild.ipu.chip.formats import Precision

_STATISTICS = "fp32(rows, 2)"
_STATE = f"2 * fp16(rows, x_columns) + {_STATISTICS}"


def _kernel(kind: str, reads: dict[str, str], out: str, arguments: dict[str, str], cycles: str) -> Kernel:
    source = Source(f"{kind}.c")
    return Kernel(kind, reads, {"out": out}, arguments, cycles, kind, keeps_padding=True, source=source)


COPY = _kernel(
    "copy",
    {"x": "(count - 1) * x_stride + size"},
    "(count - 1) * out_stride + size",
    {"size": "size", "count": "size", "x_stride": "integer", "out_stride": "integer"},
    "copy(size, count, x | out | x_stride | out_stride)",
)
ZERO = _kernel("zero", {}, "size", {"size": "size"}, "copy(size, 1, out)")
CAST = _kernel(
    "cast",
    {"x": MATRIX},
    "fp8(rows, columns)",
    SIZES | {"scale": "scale", "in_place": "integer"},
    "cast(rows, columns, in_place)",
)
SUM = _kernel(
    "sum",
    {"x": PARTIALS},
    MATRIX,
    SIZES | {"count": "size"},
    "partial_sum(rows * padded(columns), count)",
)
TRANSPOSE = _kernel(
    "transpose",
    {"x": "fp16(x_rows, x_columns)"},
    "fp16(x_columns, x_rows)",
    {"x_rows": "size", "x_columns": "size"},
    "transpose(x_rows, padded(x_columns))",
)
MERGE = _kernel(
    "merge",
    {"x": "fp16(rows, x_columns)", "statistics": _STATISTICS, "state": f"(1 - first) * ({_STATE})"},
    _STATE,
    {"rows": "size", "x_columns": "size", "first": "integer"},
    "merge(rows, padded(x_columns))",
)
FINISH = _kernel(
    "finish", {"state": f"2 * {MATRIX} + {_STATISTICS}"}, MATRIX, SIZES, "narrow(rows * padded(columns))"
)


def _measuring(kind: str, cycles: str) -> Kernel:
    arguments = {"rows": "size", "x_columns": "size"}
    return _kernel(kind, {"x": "fp16(rows, x_columns)"}, "fp32(rows, 8)", arguments, cycles)


STATISTICS = _measuring("statistics", "layernorm(rows, padded(x_columns)) + softmax(rows, padded(x_columns))")
MOMENTS = _measuring("moments", "half_layernorm(rows, padded(x_columns))")


def _by_rows(
    name: str, reads: dict[str, str], out: str, arguments: dict[str, str], cycles: str, kind: str = ""
) -> Kernel:
    kernel = _kernel(name, reads, out, arguments, cycles)
    return evolve(kernel, kind=kind, whole_rows=True, uses_statistics=True)


_NORM = MATRIX, SIZES | {"epsilon": "float"}, "layernorm(rows, padded(columns))", "norm"
LAYERNORM = _by_rows("layernorm", {"x": MATRIX, "gain": ROW, "bias": ROW}, *_NORM)
RMSNORM = _by_rows("rmsnorm", {"x": MATRIX, "gain": ROW}, *_NORM)
ROW_SOFTMAX = evolve(
    _by_rows("row_softmax", {"x": MATRIX}, MATRIX, SIZES, "softmax(rows, padded(columns))"),
    keeps_padding=False,
)


def variant(kernel: Kernel, **switches: bool) -> Kernel:
    """Compiled with a macro for each switch, and named after those that are on."""
    assert kernel.source
    macros = dict(kernel.source.macros) | {name.upper(): str(int(on)) for name, on in switches.items()}
    name = "_".join([kernel.name, *(name for name, on in switches.items() if on)])
    return evolve(kernel, name=name, source=Source(kernel.source.file, macros))


def in_fp32(kernel: Kernel, operands: Collection[str]) -> Kernel:
    """With these operands in FP32, where it had FP16. If there are any, it works at half the rate."""
    if not (bits := sum(1 << index for index, name in enumerate(kernel.operands) if name in operands)):
        return kernel
    assert kernel.source
    reads, writes = (
        {name: extent.replace("fp16(", "fp32(") if name in operands else extent for name, extent in each}
        for each in (kernel.reads, kernel.writes)
    )
    is_whole = bits + 1 == 1 << len(kernel.operands)
    return evolve(
        kernel,
        name=f"{kernel.name}_fp32" + f"_{bits:x}" * (not is_whole),
        reads=reads,
        writes=writes,
        cycles=re.sub(r"padded\(\w+\)", r"2 * \g<0>", kernel.cycles),
        source=evolve(kernel.source, macros=(*kernel.source.macros, ("FP32", str(bits)))),
    )


def gemm(precision: Precision, unchecked: bool = False) -> Kernel:
    """Its sums are multiplied by 4^scale. If it is `unchecked`, one that overflows becomes infinite."""
    kernel = _kernel(
        "gemm",
        {"left": f"{precision}(rows, left_columns)", "right": f"{precision}(padded(columns), left_columns)"},
        MATRIX,
        SIZES | {"left_columns": "size", "scale": "scale"},
        f"gemm_{precision}(rows, columns, left_columns, right)",
    )
    return variant(kernel, fp8=precision == "fp8", unchecked=unchecked)


def softmax(
    precision: Precision,
    mask_rows: int = 0,
    padding: bool = False,
    causal: bool = False,
    fp32_mask: bool = False,
) -> Kernel:
    """Attention's. Each kind of mask is priced as one more add, which is at half the rate for one in FP32."""
    is_fp8, mask, is_row = precision == "fp8", mask_rows > 0, mask_rows == 1
    reads = {"x": MATRIX} | ({"mask": ROW if is_row else MATRIX} if mask else {})
    reads |= {"padding": ROW} if padding else {}
    arguments = SIZES | {"multiplier": "float", "scale": "scale"}
    arguments |= {"first_row": "integer", "diagonal": "integer"} if causal else {}
    cycles = f"softmax(rows, padded{'_fp8' * is_fp8}(columns))"
    for count, width in (mask + padding + causal - fp32_mask, ""), (int(fp32_mask), "2 * "):
        cycles += f" + {count} * add(rows, {width}padded(columns), {int(padding or is_row)})" * bool(count)
    writes = {"out": f"{precision}(rows, columns)", "statistics": _STATISTICS}
    kernel = evolve(_kernel("softmax", reads, "", arguments, cycles), writes=writes, whole_rows=True)
    kernel = variant(kernel, fp8=is_fp8, masked=mask, by_row=is_row, padded=padding, causal=causal)
    return evolve(in_fp32(kernel, ["mask"] * fp32_mask), cycles=cycles)


def stack(maximum: bool) -> Kernel:
    """Like SUM, but it may take the maximum, and it multiplies the result."""
    arguments = SIZES | {"count": "size", "multiplier": "float"}
    cycles = "partial_sum(rows * padded(columns), count + 1)"
    return variant(_kernel("stack", dict(SUM.reads), MATRIX, arguments, cycles), maximum=maximum)


def reduce(maximum: bool) -> Kernel:
    """The sum or the maximum of each row, times a multiplier."""
    arguments = {"rows": "size", "x_columns": "size", "multiplier": "float"}
    cycles = "layernorm(rows, padded(x_columns))"
    kernel = _by_rows("reduce", {"x": "fp16(rows, x_columns)"}, COLUMN, arguments, cycles)
    return variant(kernel, maximum=maximum)


def in_parts(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """For a kernel that uses statistics: one that measures a part of each row, and one that merges them.

    A norm needs no exponentials. Its two kernels share the work of one, and merge in two passes over FP32.
    """
    measure, cycles = STATISTICS, f"{kernel.cycles} + parts * merge(rows, 16)"
    if kernel.kind == "norm":
        measure, cycles = MOMENTS, "half_layernorm(rows, padded(columns)) + narrow(2 * 8 * parts * rows)"
    return measure, evolve(
        variant(kernel, parts=True),
        reads=(*kernel.reads, ("statistics", "fp32(rows, 8 * parts)")),
        arguments=(*kernel.arguments, ("parts", "size")),
        cycles=cycles,
    )


def elementwise(name: str, extents: Sequence[str], numbers: Iterable[str], values: Iterable[str]) -> Kernel:
    """A generated kernel. It still lacks a price."""
    reads = {f"x{index}": extent.format(f"x{index}") for index, extent in enumerate(extents)}
    arguments = SIZES | dict.fromkeys(numbers, "float") | ({"count": "size"} if PARTIALS in extents else {})
    for operand, extent in zip(reads, extents, strict=True):
        arguments |= {f"{operand}_rows": "size"} if extent == TILED else {}
        arguments |= {f"{operand}_columns": "size", "first_row": "integer"} if extent == DOWN else {}
    source = Source("elementwise.c", values=tuple(values))
    return evolve(_kernel("elementwise", reads, MATRIX, arguments, ""), name=name, source=source)
