"""The expand stage: from whole-device steps to a row for each call and transfer."""

from typing import Literal

import numpy as np
from attrs import evolve, frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.calls import Kernel
from ipubuild.ipu.chip.kernels import COPY, ZERO
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low import computes, ir
from ipubuild.ipu.compiler.low.batches import batches
from ipubuild.ipu.compiler.low.buffers import Place, allocate
from ipubuild.ipu.compiler.low.copies import Batch
from ipubuild.ipu.compiler.low.footprint import table_bound
from ipubuild.ipu.compiler.low.loads import loads
from ipubuild.ipu.compiler.low.verify import verify
from ipubuild.ipu.compiler.mid.ir import Compute, Mid
from ipubuild.ipu.package.program import Port


@frozen
class Expanded:
    low: ir.Low
    kernels: dict[str, Kernel]


def expand(mid: Mid, geometry: GeometryCache | None = None) -> Expanded:
    geometry = geometry or GeometryCache()
    buffers, places = allocate(mid)
    inputs = [_host(name, "input", shape, places[name]) for name, shape in sorted(mid.inputs.items())]
    blocks = [ir.Block("", 1, tuple(inputs))]
    for region in mid.regions:
        steps: list[ir.Step] = [
            _host(each.name, "input", each.shape, places[each.name], each.arrays) for each in region.inputs
        ]
        for step in batches(region.body, places):
            if isinstance(step, list):
                batch = Batch(buffers, places, geometry, region.count > 1)
                for copy in step:
                    batch.add(copy)
                steps += batch.steps()
            elif isinstance(step, Compute):
                steps.append(computes.lower(step, places))
            else:
                steps.append(_host(step.site, "output", step.shape, places[step.value], step.arrays))
        blocks.append(ir.Block(region.name, region.count, tuple(steps)))
    everything = [step for block in blocks for step in block.steps]
    kept = tuple(block for block in blocks if block.steps)
    low = ir.Low(mid.tiles, buffers, kept, loads(mid, places), table_bound(everything, mid.tiles), mid.host)
    verify(low)
    called = {step.kernel.name for step in everything if isinstance(step, ir.Calls)}
    known = [step.kernel for step in mid.steps if isinstance(step, Compute)]
    kernels: dict[str, Kernel] = {}
    for priced in COPY, ZERO, *known:
        kernel = evolve(priced, cycles="")  # A price is no part of the code.
        if kernel.name in called and kernels.setdefault(kernel.name, kernel) != kernel:
            raise BuildError(f"Two different kernels are named {kernel.name}.")
    return Expanded(low, kernels)


def _host(
    name: str,
    direction: Literal["input", "output"],
    shape: tuple[int, ...],
    place: Place,
    arrays: tuple[str, ...] = (),
) -> ir.Access:
    shards, offsets = place.value.layout.shards, np.full(len(place.tiles), place.offset)
    columns = place.tiles, offsets, shards.row, shards.rows, shards.column, shards.columns
    tile, address, row, rows, column, widths = (each.astype(np.int32) for each in columns)
    assert place.value.precision != "fp8"
    port = Port(
        name, direction, shape, tile, address, row, rows, column, widths, place.value.precision, arrays
    )
    return ir.Access(name, (place.buffer,), port)
