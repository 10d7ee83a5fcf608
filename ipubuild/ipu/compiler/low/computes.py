"""Lowers a Compute to one call on each owner."""

import numpy as np
from attrs import evolve

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.chunks import chunks
from ipubuild.ipu.compiler.low.buffers import Place
from ipubuild.ipu.compiler.low.ir import Calls
from ipubuild.ipu.compiler.mid.ir import Compute


def lower(compute: Compute, places: dict[str, Place]) -> Calls:
    kernel, result = compute.kernel.without_source(), places[compute.site]
    # For an operand that it lacks, and will not read, a call names its own result.
    reads = [*compute.operands, *[compute.site] * (len(kernel.reads) - len(compute.operands))]
    operands = [places[name] for name in (*reads, *compute.results)]
    known: dict[str, Ints | float] = {**_of_shards(kernel.operands, operands, result), **compute.arguments}
    arguments = np.zeros((len(result.tiles), len(kernel.arguments)), np.int32)
    for index, (name, kind) in enumerate(kernel.arguments):
        if name not in known:
            raise BuildError(f"{compute.site}: it has no value for {name!r}. {suggestion(name, known)}")
        value = known[name]
        arguments[:, index] = np.array(value, np.float32).view(np.int32) if kind == "float" else value
    offsets = np.tile([place.offset for place in operands], (len(arguments), 1))
    buffers, strides = tuple(place.buffer for place in operands), tuple(place.stride for place in operands)
    calls = Calls(compute.site, kernel, buffers, result.tiles, offsets, arguments, strides)
    return _in_chunks(calls) if kernel.kind == "cast" and result.value.alias else calls


def _of_shards(names: list[str], operands: list[Place], result: Place) -> dict[str, Ints | float]:
    """The arguments that any kernel can ask for. Those with no operand's name are the result's."""
    layout = result.value.layout
    known: dict[str, Ints | float] = {
        "first_row": layout.shards.row % layout.rows[-1],
        "scale": result.value.scale,
        "in_place": result.value.alias is not None,
    }
    for prefix, place in zip(["", *(f"{name}_" for name in names)], [result, *operands], strict=True):
        shards = place.value.layout.shards
        known |= {f"{prefix}rows": shards.rows, f"{prefix}columns": shards.columns}
    return known


def _in_chunks(casts: Calls) -> Calls:
    parts = [
        (call, *chunk)
        for call, (rows, columns) in enumerate(casts.arguments[:, :2].tolist())
        for chunk in chunks(rows, columns) or ()
    ]
    call, start, stop = np.array(parts).T
    arguments = casts.arguments[call]
    arguments[:, 1] = np.minimum(arguments[:, 1], 32 * stop) - 32 * start
    offsets = casts.offsets[call] + np.outer(start * arguments[:, 0], [64, 32])
    return evolve(casts, tile=casts.tile[call], offsets=offsets, arguments=arguments)
