"""The schedule stage: tile programs with real addresses and timed exchange tables."""

import numpy as np
from attrs import evolve

from ipubuild.compiler.backend.phases import schedule_phase
from ipubuild.compiler.backend.placement import Placement
from ipubuild.compiler.backend.verify import verify
from ipubuild.compiler.low import ir
from ipubuild.package import program as final


def schedule(low: ir.Low, placement: Placement) -> final.Program:
    blocks = [
        final.Block(block.name, block.count, tuple(_step(step, low, placement) for step in block.steps))
        for block in low.blocks
    ]
    symbols = []
    for name, slot in sorted(placement.slots.items()):
        buffer = low.buffers[name]
        size, tiles = buffer.size, buffer.tiles.astype(np.int16)
        symbols.append(final.Symbol(name, buffer.role, slot.address, size, slot.first, slot.last, tiles))
    program = final.Program(
        low.tiles,
        placement.code_address,
        placement.table_address,
        placement.table_end,
        tuple(blocks),
        {name: _scatter(pieces, low, placement) for name, pieces in low.weights.items()},
        tuple(symbols),
        low.host,
    )
    verify(program)
    return program


def _step(step: ir.Step, low: ir.Low, placement: Placement) -> final.Step:
    if isinstance(step, ir.Exchange):
        return schedule_phase(step, low, placement)
    bases = np.array([placement.slots[name].address for name in step.buffers], np.int32)
    if isinstance(step, ir.Access):
        return evolve(step.port, address=step.port.address + bases)
    addresses, arguments = (step.offsets + bases).astype(np.int32), step.arguments.astype(np.int32)
    return final.Calls(step.site, step.kernel, step.strides, step.tile.astype(np.int16), addresses, arguments)


def _scatter(loads: tuple[ir.Load, ...], low: ir.Low, placement: Placement) -> final.Scatter:
    tables = []
    for load in loads:
        tiles, address = low.buffers[load.buffer].tiles, placement.slots[load.buffer].address + load.offset
        tables.append([tiles, np.full(len(tiles), address), load.sizes])
    return final.Scatter(*np.concatenate(tables, axis=1).astype(np.int32))
