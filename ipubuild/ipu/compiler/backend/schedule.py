"""The schedule stage: tile programs with real addresses and timed exchange tables."""

import numpy as np
from attrs import evolve

from ipubuild.ipu.compiler.backend.phases import Bookings, schedule_phase
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.backend.verify import verify
from ipubuild.ipu.compiler.low import ir
from ipubuild.ipu.package import program as final


def schedule(low: ir.Low, placement: Placement, bookings: Bookings | None = None) -> final.Program:
    bookings, blocks = bookings or Bookings(), []
    for block in low.blocks:
        steps = tuple(_step(step, low, placement, bookings) for step in block.steps)
        blocks.append(final.Block(block.name, block.count, steps))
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
        tuple(_scatter(load, placement) for load in low.weights),
        tuple(symbols),
        low.host,
    )
    verify(program)
    return program


def _step(step: ir.Step, low: ir.Low, placement: Placement, bookings: Bookings) -> final.Step:
    if isinstance(step, ir.Exchange):
        return schedule_phase(step, low.tiles, placement, bookings)
    bases = np.array([placement.slots[name].address for name in step.buffers], np.int32)
    if isinstance(step, ir.Access):
        return evolve(step.port, address=step.port.address + bases)
    addresses, arguments = (step.offsets + bases).astype(np.int32), step.arguments.astype(np.int32)
    return final.Calls(step.site, step.kernel, step.strides, step.tile.astype(np.int16), addresses, arguments)


def _scatter(load: ir.Load, placement: Placement) -> final.Scatter:
    return evolve(load.scatter, address=load.scatter.address + placement.slots[load.buffer].address)
