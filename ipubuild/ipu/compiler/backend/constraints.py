"""What placement must respect: when buffers live, and which may not share a memory element."""

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip.exchange import loops_back
from ipubuild.ipu.compiler.low.ir import Calls, Exchange, Low
from ipubuild.ipu.compiler.low.lifetimes import lifetimes


@frozen
class Constraints:
    """The matrices have a row and a column for each of `names`."""

    names: list[str]
    lives: dict[str, tuple[int, int]]
    together: np.ndarray  # Alive at one time on one tile.
    apart: np.ndarray  # Accessed in one cycle.
    streamed: set[str]  # The right operands of GEMMs, which load faster from interleaved memory.


def constraints_of(low: Low) -> Constraints:
    names = sorted(low.buffers)
    index = {name: position for position, name in enumerate(names)}
    touched = [(block.count, [step.buffers for step in block.steps]) for block in low.blocks]
    lives = lifetimes(low.buffers, touched)
    first, last = np.array([lives[name] for name in names]).T
    present = np.zeros((len(names), low.tiles), bool)
    for name, buffer in low.buffers.items():
        present[index[name], buffer.tiles] = True
    bits = np.packbits(present, axis=1)
    meet = np.array([(bits & row).any(axis=1) for row in bits])
    together = meet & (first[:, None] <= last) & (first <= last[:, None])
    apart, streamed = np.zeros_like(together), set()
    for step in low.steps:
        if isinstance(step, Calls) and step.kernel.kind == "gemm":
            left, right, out = step.buffers
            apart[index[left], index[out]] = True
            streamed.add(right)
        elif isinstance(step, Exchange):
            for copy in step.copies:
                back = loops_back(copy.sender, copy.receivers, copy.audience)
                apart[index[copy.source], index[copy.destination]] |= back.any()
    return Constraints(names, lives, together, apart | apart.T, streamed)
