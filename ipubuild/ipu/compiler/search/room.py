"""Whether a plan may fit the chip, judged with no kernel compiled and no exchange scheduled."""

import numpy as np

from ipubuild.ipu.chip import chip
from ipubuild.ipu.compiler.backend.place import place
from ipubuild.ipu.compiler.capacity import TENSOR_BYTES, NoRoom
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.expand import expand
from ipubuild.ipu.compiler.low.footprint import phase_bytes
from ipubuild.ipu.compiler.low.ir import Exchange
from ipubuild.ipu.compiler.low.memory import memory
from ipubuild.ipu.compiler.mid.ir import Mid


def may_fit(mid: Mid, geometry: GeometryCache, code_elements: int) -> bool:
    """`code_elements` is a guess at the size of its code."""
    if memory(mid).max() > TENSOR_BYTES:
        return False
    low = expand(mid, geometry).low
    phases = [step for step in low.steps if isinstance(step, Exchange)]
    least_tables = sum(phase_bytes(phase, low.tiles, continuing=True) for phase in phases)
    if np.max(least_tables) > chip.TABLE_BYTES:
        return False
    try:
        place(low, code_elements)
    except NoRoom:
        return False
    return True
