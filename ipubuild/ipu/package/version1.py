"""Reads the program of a version 1 package.

That only names its kernels, has a row for each tile that hears a send, and stores weights shard by shard.
"""

from typing import Any

import numpy as np
from attrs import evolve

from ipubuild.ipu.chip import kernels
from ipubuild.ipu.chip.calls import MATRIX, ROW, SIZES, Kernel
from ipubuild.ipu.chip.chip import WORD, Ints
from ipubuild.ipu.package.program import Scatter, Transfers


def _on_rows(kind: str, reads: dict[str, str], cycles: str, **arguments: str) -> Kernel:
    reads = {"x": MATRIX} | reads
    return Kernel(kind, reads, {"out": MATRIX}, SIZES | arguments, cycles, kind, keeps_padding=True)


_KERNELS = [
    kernels.COPY,
    kernels.ZERO,
    kernels.CAST,
    kernels.SUM,
    kernels.TRANSPOSE,
    kernels.MERGE,
    kernels.FINISH,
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
        if "sends" in step:
            step["transfers"] = _transfers(step.pop("sends"), step.pop("receives"))
    ports = [step for step in steps if "direction" in step and step["direction"] == "input"]
    inputs = [{"name": port["name"], "shape": port["shape"]} for port in ports]
    weights = [_scatter(name, **table) for name, table in program["weights"].items()]
    return program | {"host": {"inputs": inputs}, "weights": weights}


def _scatter(name: str, tile: Ints, address: Ints, size: Ints) -> Scatter:
    offset = np.cumsum(size, dtype=np.int32) - size
    return Scatter(name, ((name, 0),), 0, 0, tile, address, offset, size, np.ones_like(size))


def _transfers(sends: dict[str, Ints], receives: dict[str, Ints]) -> list[Transfers]:
    """One table for each stride and number of listeners. A tile's rows are in order of time."""
    known = sends["tile"].astype(np.int64) << 32 | sends["time"]
    wanted = receives["source"].astype(np.int64) << 32 | receives["time"]
    order = np.argsort(wanted, kind="stable")
    found, first, widths = np.unique(wanted[order], return_index=True, return_counts=True)
    destination = receives["address"][order[first]]
    agreed = np.array_equal(found, known) and all(
        np.array_equal(receives[name][order], column.repeat(widths))
        for name, column in (("address", destination), ("words", sends["words"]))
    )
    if not agreed or ((sends["address"] | destination) % WORD).any():
        raise ValueError("its sends and receives do not match")
    tables = []
    for width, stride in np.unique(np.stack([widths, sends["stride"]]), axis=1).T.tolist():
        rows = np.flatnonzero((widths == width) & (sends["stride"] == stride))
        listeners = receives["tile"][order[first[rows, None] + np.arange(width)]]
        receivers, audience = np.unique(listeners, axis=0, return_inverse=True)
        columns = {name: sends[name][rows] for name in ("time", "words", "paired")}
        columns |= {"sender": sends["tile"][rows], "audience": audience.ravel().astype(np.int32)}
        columns |= {"source_offset": sends["address"][rows] // WORD}
        columns |= {"destination_offset": destination[rows] // WORD}
        tables.append(Transfers(0, 0, stride, receivers, site="", **columns))
    return tables
