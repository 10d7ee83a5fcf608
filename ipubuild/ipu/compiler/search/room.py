"""Whether a plan may fit the chip, judged with no kernel compiled and no exchange scheduled."""

import numpy as np

from ipubuild.ipu.chip import chip, exchange
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.low.ir import Exchange, Low
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.mid.ir import Mid


def may_fit(mid: Mid, geometry: GeometryCache, code_elements: int) -> bool:
    """`code_elements` is a guess at the size of its code."""
    if memory(mid).max() > TENSOR_BYTES:
        return False
    low = expand(mid, geometry).low
    if _least_table_bytes(low) > chip.TABLE_BYTES:
        return False
    try:
        place(low, code_elements)
    except NoRoom:
        return False
    return True


def _least_table_bytes(low: Low) -> int:
    """The fullest tile's exchange tables, if every receive continued the one before."""
    tables = np.zeros(low.tiles, np.int64)
    for step in (step for block in low.blocks for step in block.steps if isinstance(step, Exchange)):
        senders = np.concatenate([copy.sender for copy in step.copies])
        words = np.concatenate([copy.words for copy in step.copies])
        receives = sum(exchange.received(copy.receivers, copy.audience, low.tiles) for copy in step.copies)
        tables += exchange.table_bytes(low.tiles, senders, words, receives, receives)
    return int(tables.max())
