"""A coarse count of a mid program's memory, before it is expanded."""

import numpy as np

from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.low.batches import batches
from ipubuild.ipu.compiler.low.buffers import allocate
from ipubuild.ipu.compiler.low.lifetimes import lifetimes
from ipubuild.ipu.compiler.mid.ir import Mid


def memory(mid: Mid) -> Ints:
    """The bytes of the fullest tile at each step, with no code, tables, staging or holes."""
    buffers, places = allocate(mid)
    blocks = [(1, [[places[name].buffer for name in mid.inputs]])]
    for region in mid.regions:
        steps = [batch if isinstance(batch, list) else [batch] for batch in batches(region.body, places)]
        names = [[name for step in each for name in (*step.operands, *step.results)] for each in steps]
        blocks.append((region.count, [[places[name].buffer for name in each] for each in names]))
    changes = np.zeros((sum(len(steps) for _, steps in blocks) + 1, mid.tiles), np.int64)
    for name, (first, last) in lifetimes(buffers, blocks).items():
        changes[first, buffers[name].tiles] += buffers[name].size
        changes[last + 1, buffers[name].tiles] -= buffers[name].size
    fullest: Ints = np.cumsum(changes[:-1], axis=0).max(axis=1)
    return fullest
