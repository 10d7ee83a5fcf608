"""Checks that every call and transfer stays inside the shards that it names."""

import numpy as np

from ipubuild.compiler.low.ir import Calls, Exchange, Low
from ipubuild.errors import BuildError
from ipubuild.target.calls import extents
from ipubuild.target.chip import WORD, Ints


def verify(low: Low) -> None:
    def require_inside(site: str, name: str, tiles: Ints, offsets: Ints, sizes: Ints) -> None:
        """`tiles` has a row of tiles for each range."""
        room = np.zeros(low.tiles, np.int64)
        room[low.buffers[name].tiles] = low.buffers[name].sizes
        outside = (offsets[:, None] < 0) | ((offsets + sizes)[:, None] > room[tiles])
        if outside.any():
            raise BuildError(f"{site}: it reaches outside {name} on tile {tiles[outside][0]}")

    for block in low.blocks:
        for step in block.steps:
            if isinstance(step, Calls):
                operands = zip(
                    step.buffers, step.offsets.T, extents(step.kernel, step.arguments), strict=True
                )
                for name, offsets, sizes in operands:
                    require_inside(step.site, name, step.tile[:, None], offsets, sizes)
            elif isinstance(step, Exchange):
                for copy in step.copies:
                    sizes = WORD * copy.words.astype(np.int32)
                    require_inside(copy.site, copy.source, copy.sender[:, None], copy.source_offset, sizes)
                    receivers = copy.receivers[copy.audience]
                    require_inside(copy.site, copy.destination, receivers, copy.destination_offset, sizes)
