"""When each buffer lives: its first and last step, counted through all blocks."""

from collections.abc import Iterable, Mapping, Sequence

from ipubuild.ipu.compiler.low.ir import Buffer
from ipubuild.ipu.package.program import LASTING

Touched = tuple[int, Sequence[Iterable[str]]]  # A block's count, and the buffers that each of its steps uses.


def lifetimes(buffers: Mapping[str, Buffer], blocks: Sequence[Touched]) -> dict[str, tuple[int, int]]:
    """Parameters and state live through the program, for its next run. A loop keeps what it was given."""
    end = sum(len(steps) for _, steps in blocks) - 1
    lives = {name: (0, end) for name, buffer in buffers.items() if buffer.role in LASTING}
    start = 0
    for count, steps in blocks:
        for now, names in enumerate(steps, start):
            for name in names:
                first, last = lives.get(name, (now, now))
                kept = count > 1 and first < start
                lives[name] = first, max(last, start + len(steps) - 1 if kept else now)
        start += len(steps)
    return lives
