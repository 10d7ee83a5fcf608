"""Lowers a Compute to one call on each owner."""

import numpy as np
from attrs import evolve

from ipubuild.compiler.chunks import chunks
from ipubuild.compiler.low.buffers import Place
from ipubuild.compiler.low.ir import Calls
from ipubuild.compiler.mid.ir import Compute
from ipubuild.target.calls import ARGUMENTS
from ipubuild.target.chip import Ints


def lower(compute: Compute, places: dict[str, Place]) -> Calls:
    operands = [places[name] for name in (*compute.operands, *compute.results)]
    first, result = operands[0].value, places[compute.site].value
    shards = first.layout.shards
    sizes = [shards.rows, shards.columns]
    constant = int(np.float32(compute.constant).view(np.int32))
    rest: list[Ints | int] = []
    match compute.kernel.kind:
        case "gemm":
            sizes, rest = [shards.rows, result.layout.shards.columns, shards.columns], [first.scale]
        case "sum":
            rest = [first.layout.stack]
        case "cast":
            rest = [result.scale, result.alias is not None]
        case "add":
            rest = [operands[1].value.layout.shape != first.layout.shape]
        case "layernorm":
            rest = [constant]
        case "softmax":
            rest = [constant, result.scale]
        case "merge" if (
            len(operands) == 3
        ):  # No state yet: the call names its own result, and reads none of it.
            operands, rest = [*operands, operands[-1]], [1]
        case "finish":
            sizes = [shards.rows, result.layout.shards.columns]
    arguments = np.zeros((first.layout.owners, ARGUMENTS), np.int32)
    columns: list[Ints | int] = [*sizes, *rest]
    for index, column in enumerate(columns):
        arguments[:, index] = column
    offsets = np.tile([place.offset for place in operands], (len(arguments), 1))
    buffers = tuple(place.buffer for place in operands)
    calls = Calls(compute.site, compute.kernel, buffers, operands[0].tiles, offsets, arguments)
    return _in_chunks(calls) if compute.kernel.kind == "cast" and result.alias else calls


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
