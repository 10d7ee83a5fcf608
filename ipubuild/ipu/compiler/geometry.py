"""Which bytes a copy moves between two layouts. It knows no values, tiles, addresses or policy.

A copy falls into pieces, one for each source shard, destination shard and window that meet. Pieces of the
same proportions are one case, whose spans (offsets, bytes, rows, strides) are worked out once.
"""

import numpy as np
from attrs import astuple, frozen

from ipubuild.ipu.chip.chip import WORD, Ints, ceil_div, round_up, total_by
from ipubuild.ipu.chip.exchange import pairable, price
from ipubuild.ipu.chip.formats import PANEL_BYTES
from ipubuild.ipu.compiler.mid.ir import Windows
from ipubuild.ipu.compiler.mid.layout import Layout


@frozen
class Spans:
    """Each row moves `rows` runs of `size` bytes from one owner's shard to another's first replica."""

    source: Ints
    destination: Ints
    source_offset: Ints
    destination_offset: Ints
    size: Ints
    rows: Ints
    source_stride: Ints
    destination_stride: Ints

    def select(self, chosen: Ints) -> "Spans":
        return Spans(*(column[chosen] for column in astuple(self, recurse=False)))


@frozen
class Pairing:
    """`pieces` has the columns source, destination, source offset, destination offset and case.

    `cases` has the last six columns of Spans, relative to the piece. Case i has the rows from `edges[i]`. The
    rest is by owner: the cycles for which a source sends and a destination receives, and the bytes that it
    gets. Then come those of the cycles that are in transfers long enough to be paired.
    """

    pieces: Ints
    cases: Ints
    edges: Ints
    sent: Ints
    received: Ints
    covered: Ints
    pairable_sent: Ints
    pairable_received: Ints

    @property
    def size(self) -> int:
        return sum(table.nbytes for table in astuple(self, recurse=False))

    def spans(self) -> Spans:
        piece, nth = enumerate_runs(np.diff(self.edges)[self.pieces[4]])
        source, destination, source_start, start, case = self.pieces[:, piece].astype(np.int64)
        source_offset, offset, *rest = self.cases[:, self.edges[case] + nth].astype(np.int64)
        return Spans(source, destination, source_start + source_offset, start + offset, *rest)


def enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 3], the parents [0, 0, 1, 1, 1] and the ordinals [0, 1, 0, 1, 2]."""
    parent = np.repeat(np.arange(len(counts)), counts)
    return parent, np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]


def pair(source: Layout, destination: Layout, windows: Windows, element: int) -> Pairing:
    """`element` is the size of one element in bytes."""
    blocks = windows.table
    blocks[1::2] *= element
    source_width, width = (layout.columns[-1] * element for layout in (source, destination))
    # A window that ends both matrices at one place in a panel takes the source's zero padding along.
    ends = (blocks[1] + blocks[5] == source_width) & (blocks[3] + blocks[5] == width)
    blocks[5] += ends * (source_width % PANEL_BYTES == width % PANEL_BYTES) * (-width % PANEL_BYTES)
    cuts = _edges(source, element), _edges(destination, element)
    for axis in (0, 1):
        for side in (0, 1):
            blocks = _split(blocks, axis, side, cuts[side][axis])
    source_owner, source_offset, source_rows = _locate(source, *cuts[0], blocks[0], blocks[1])
    owner, offset, rows = _locate(destination, *cuts[1], blocks[2], blocks[3])
    keys = np.stack([source_rows, rows, blocks[1] % PANEL_BYTES, blocks[3] % PANEL_BYTES, *blocks[4:]])
    order = np.lexsort(keys)
    new = np.concatenate([[True], np.diff(keys[:, order]).any(axis=0)])
    case = np.empty_like(order)
    case[order] = np.cumsum(new) - 1
    cases = [_spans_of(*key) for key in keys[:, order[new]].T.tolist()]
    sizes = blocks[4] * blocks[5]
    spans, edges = np.array([span for each in cases for span in each]).T, np.cumsum([0, *map(len, cases)])
    words = ceil_div(spans[2], WORD)
    every = spans[3] * price(words)
    prices = np.add.reduceat([every, every * pairable(words, spans[0] | spans[1])], edges[:-1], axis=1)
    cycles, long = prices[:, case]
    return Pairing(
        np.stack([source_owner, owner, source_offset, offset, case]).astype(np.int32),
        spans.astype(np.int32, order="C"),
        edges.astype(np.int32),
        total_by(source_owner, cycles, source.owners).astype(np.int32),
        total_by(owner, cycles, destination.owners).astype(np.int32),
        total_by(owner, sizes, destination.owners).astype(np.int32),
        total_by(source_owner, long, source.owners).astype(np.int32),
        total_by(owner, long, destination.owners).astype(np.int32),
    )


def _edges(layout: Layout, element: int) -> tuple[Ints, Ints]:
    """Shard edges in rows through all groups, and in bytes along a padded row."""
    groups, height, _ = layout.shape
    rows = np.add.outer(np.arange(groups) * height, layout.rows[:-1])
    return np.append(rows, groups * height), round_up(np.array(layout.columns) * element, PANEL_BYTES)


def _split(blocks: Ints, axis: int, side: int, edges: Ints) -> Ints:
    """Cuts blocks, which are as in Windows, where one side crosses an edge."""
    start, length = blocks[2 * side + axis], blocks[4 + axis]
    first = np.searchsorted(edges, start, "right")
    parent, nth = enumerate_runs(np.searchsorted(edges, start + length) - first + 1)
    low = np.maximum(start[parent], edges[first[parent] + nth - 1])
    high = np.minimum((start + length)[parent], edges[first[parent] + nth])
    parts: Ints = blocks[:, parent]
    parts[[axis, 2 + axis]] += low - start[parent]
    parts[4 + axis] = high - low
    return parts


def _locate(layout: Layout, rows: Ints, columns: Ints, row: Ints, column: Ints) -> tuple[Ints, Ints, Ints]:
    """The owner of each block, the offset of its first panel row, and the rows in its shard."""
    down, across = np.searchsorted(rows, row, "right") - 1, np.searchsorted(columns, column, "right") - 1
    group, part = np.divmod(down, layout.counts["r"])
    stack, depth = np.divmod(group, layout.stack)
    owner = stack * layout.stride("g") + part * layout.stride("r") + across * layout.stride("c")
    height = np.diff(rows)[down]
    panel = (depth * np.diff(columns)[across] + column - columns[across]) // PANEL_BYTES
    return owner, (panel * height + row - rows[down]) * PANEL_BYTES, height


def _spans_of(
    source_rows: int, rows: int, source_lead: int, lead: int, height: int, width: int
) -> list[list[int]]:
    """The spans of a block of `height` rows and `width` bytes that starts `lead` bytes into a panel."""
    if source_rows == rows == 1:
        return [[source_lead, lead, width, 1, 0, 0]]
    spans, done = [], 0
    while done < width:
        source_panel, source_byte = divmod(source_lead + done, PANEL_BYTES)
        panel, byte = divmod(lead + done, PANEL_BYTES)
        offsets = [source_panel * source_rows * PANEL_BYTES + source_byte, panel * rows * PANEL_BYTES + byte]
        size = min(PANEL_BYTES - max(source_byte, byte), width - done)
        panels = (width - done) // PANEL_BYTES if size == PANEL_BYTES else 1
        if size < PANEL_BYTES:
            spans.append([*offsets, size, height, PANEL_BYTES, PANEL_BYTES])
        elif source_rows == rows == height:
            spans.append([*offsets, panels * height * size, 1, 0, 0])
        else:
            spans.append([*offsets, height * size, panels, source_rows * size, rows * size])
        done += panels * size
    return spans
