"""Checks that every call and transfer stays inside the shards that it names."""

import numpy as np

from ipubuild.compiler.low.ir import Calls, Exchange, Low
from ipubuild.errors import BuildError
from ipubuild.target import formulas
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
        later = block.count - 1
        for step in block.steps:
            if isinstance(step, Calls):
                extents = formulas.extents(step.kernel, step.arguments)
                for name, offsets, sizes, stride in zip(
                    step.buffers, step.offsets.T, extents, step.strides, strict=True
                ):
                    require_inside(step.site, name, step.tile[:, None], offsets, sizes + later * stride)
            elif isinstance(step, Exchange):
                for copy in step.copies:
                    sizes = WORD * copy.words.astype(np.int32)
                    require_inside(
                        copy.site,
                        copy.source,
                        copy.sender[:, None],
                        copy.source_offset,
                        sizes + later * copy.stride,
                    )
                    receivers = copy.receivers[copy.audience]
                    require_inside(copy.site, copy.destination, receivers, copy.destination_offset, sizes)
