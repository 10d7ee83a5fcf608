"""How a cast from FP16 to FP8 can write over its own input."""

from itertools import pairwise

from ipubuild.ipu.chip.chip import ceil_div

SHIFT = 32768  # The result starts this far below the input, which is one pair of memory elements.


def chunks(rows: int, columns: int) -> list[tuple[int, int]] | None:
    """Ranges of 32-column units, each written wholly below the elements that it reads.

    None if there are none.
    """
    unit, units = 64 * rows, ceil_div(columns, 32)
    if unit > SHIFT:
        return None
    edges = [0]
    while edges[-1] < units:
        limit = (SHIFT + edges[-1] * unit) // SHIFT * SHIFT
        edges.append(min(units, 2 * limit // unit))
    return list(pairwise(edges))
