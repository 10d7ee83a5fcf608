"""What placement must respect: when buffers live, and which may not share a memory element."""

import numpy as np
from attrs import frozen

from ipubuild.compiler.low.ir import Calls, Exchange, Low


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
    lives = _lifetimes(low)
    first, last = np.array([lives[name] for name in names]).T
    present = np.zeros((len(names), low.tiles), np.float32)
    for name, buffer in low.buffers.items():
        present[index[name], buffer.tiles] = 1
    together = (present @ present.T > 0) & (first[:, None] <= last) & (first <= last[:, None])
    apart, streamed = np.zeros_like(together), set()
    for block in low.blocks:
        for step in block.steps:
            if isinstance(step, Calls) and step.kernel.kind == "gemm":
                left, right, out = step.buffers
                apart[index[left], index[out]] = True
                streamed.add(right)
            elif isinstance(step, Exchange):
                for copy in step.copies:
                    loops_back = (copy.receivers[copy.audience] == copy.sender[:, None]).any()
                    apart[index[copy.source], index[copy.destination]] |= loops_back
    return Constraints(names, lives, together, apart | apart.T, streamed)


def _lifetimes(low: Low) -> dict[str, tuple[int, int]]:
    """Parameters live through the whole program, so that it can run again. A loop keeps what it was given."""
    end = sum(len(block.steps) for block in low.blocks) - 1
    lives = {name: (0, end) for name, buffer in low.buffers.items() if buffer.role == "parameter"}
    start = 0
    for block in low.blocks:
        for now, step in enumerate(block.steps, start):
            for name in step.buffers:
                first, last = lives.get(name, (now, now))
                kept = block.count > 1 and first < start
                lives[name] = first, max(last, start + len(block.steps) - 1 if kept else now)
        start += len(block.steps)
    return lives
