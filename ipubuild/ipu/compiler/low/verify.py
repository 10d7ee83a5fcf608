"""Checks that every call and transfer stays inside the shards that it names."""

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import formulas
from ipubuild.ipu.chip.chip import WORD, Ints
from ipubuild.ipu.compiler.low.ir import Calls, Exchange, Low


def verify(low: Low) -> None:
    def require_inside(site: str, name: str, tiles: Ints, rows: Ints, offsets: Ints, sizes: Ints) -> None:
        """Each range is on all the tiles in one of the `rows` of `tiles`."""
        room = np.zeros(low.tiles, np.int64)
        room[low.buffers[name].tiles] = low.buffers[name].sizes
        outside = (offsets < 0) | (offsets + sizes > room[tiles].min(axis=1)[rows])
        if outside.any():
            tile = min(tiles[rows[outside.argmax()]], key=room.__getitem__)
            raise BuildError(f"{site}: it reaches outside {name} on tile {tile}")

    alone = np.arange(low.tiles)[:, None]
    for block in low.blocks:
        later = block.count - 1
        for step in block.steps:
            if isinstance(step, Calls):
                extents = formulas.extents(step.kernel, step.arguments)
                operands = zip(step.buffers, step.offsets.T, extents, step.strides, strict=True)
                for name, offsets, sizes, stride in operands:
                    require_inside(step.site, name, alone, step.tile, offsets, sizes + later * stride)
            elif isinstance(step, Exchange):
                for copy in step.copies:
                    sizes, offsets = WORD * copy.words.astype(np.int32), copy.destination_offset
                    reach = sizes + later * copy.stride
                    require_inside(copy.site, copy.source, alone, copy.sender, copy.source_offset, reach)
                    require_inside(copy.site, copy.destination, copy.receivers, copy.audience, offsets, sizes)
