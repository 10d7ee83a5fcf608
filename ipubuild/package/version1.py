"""Reads the program of a version 1 package, which names its kernels and does not describe them."""

from typing import Any

from attrs import evolve

from ipubuild.target import kernels
from ipubuild.target.calls import MATRIX, ROW, SIZES, Kernel


def _on_rows(kind: str, reads: dict[str, str], cycles: str, **arguments: str) -> Kernel:
    reads = {"x": MATRIX} | reads
    return Kernel(kind, reads, {"out": MATRIX}, SIZES | arguments, cycles, kind, keeps_padding=True)


_KERNELS = [
    *(
        kernels.COPY,
        kernels.ZERO,
        kernels.CAST,
        kernels.SUM,
        kernels.TRANSPOSE,
        kernels.MERGE,
        kernels.FINISH,
    ),
    *(make(precision) for make in (kernels.gemm, kernels.softmax) for precision in ("fp16", "fp8")),
    _on_rows(
        "add",
        {"y": "fp16(one_row + (1 - one_row) * rows, columns)"},
        "add(rows, padded(columns), one_row)",
        one_row="integer",
    ),
    _on_rows("gelu", {}, "gelu(rows, padded(columns))"),
    _on_rows("bias_gelu", {"bias": ROW}, "chain(rows, padded(columns), 0, 0, 1, 1)"),
    _on_rows("layernorm", {"gain": ROW, "bias": ROW}, "layernorm(rows, padded(columns))", epsilon="float"),
]


def upgraded(program: Any) -> Any:
    """Both are plain data, as yet unchecked."""
    known = {kernel.name: kernel.without_source() for kernel in _KERNELS}
    steps = [step for block in program["blocks"] for step in block["steps"]]
    for step in steps:
        if "kernel" in step:
            old = step["kernel"]
            kernel = known[old["kind"] + "_fp8" * (old["precision"] == "fp8")]
            step["kernel"] = evolve(kernel, name=kernel.name + "_exact" * old["exact"])
            step["arguments"] = step["arguments"][:, : len(kernel.arguments)]
    ports = [step for step in steps if "direction" in step and step["direction"] == "input"]
    inputs = [{"name": port["name"], "shape": port["shape"]} for port in ports]
    return program | {"host": {"inputs": inputs}}
