"""Lowers a Copy to transfers and local calls."""

import numpy as np
from attrs import define, evolve, field

from ipubuild.ipu.chip.chip import TRANSFER_WORDS, WORD, Ints, ceil_div, round_up
from ipubuild.ipu.chip.exchange import SMALLEST_PRICE
from ipubuild.ipu.chip.formats import BYTES, PANEL_BYTES
from ipubuild.ipu.chip.kernels import COPY, ZERO
from ipubuild.ipu.compiler.geometry import Pairing, Spans, enumerate_runs
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low.buffers import Place
from ipubuild.ipu.compiler.low.ir import Buffer, Calls, Exchange, Step, Transfers
from ipubuild.ipu.compiler.low.launches import launches
from ipubuild.ipu.compiler.mid.ir import Copy

_COPY, _ZERO = COPY.without_source(), ZERO.without_source()
_TURNS, _SHORTEST = 64, 256  # How many transfers a receiver should have, and their least bytes.


@define
class Batch:
    """Independent copies that share a barrier. It adds their staging to `buffers`."""

    buffers: dict[str, Buffer]
    places: dict[str, Place]
    geometry: GeometryCache
    is_repeated: bool = False
    before: list[Calls] = field(factory=list)
    transfers: list[Transfers] = field(factory=list)
    after: list[Calls] = field(factory=list)

    def steps(self) -> list[Step]:
        return [*self.before, *([Exchange(tuple(self.transfers))] if self.transfers else []), *self.after]

    def add(self, copy: Copy) -> None:
        result = self.places[copy.site]
        layout = result.value.layout
        covered = np.zeros(layout.owners, np.int64)
        for name in copy.operands:
            source, pairing = self.places[name], pairing_of(copy, name, self.places, self.geometry)
            spans = pairing.spans()
            covered += pairing.covered
            if is_local(pairing, source, result):
                self.after.append(_local(copy.site, source, result, spans))
                continue
            staged = (spans.source_offset | spans.destination_offset | spans.size) % WORD != 0
            staged |= copy.staged & (spans.size < PANEL_BYTES) & (spans.rows > 1)
            if not staged.all():
                direct = spans.select(~staged) if staged.any() else spans
                self.transfers.append(_transfers(copy.site, source, result, direct, self.is_repeated))
            if staged.any():
                self._stage(copy.site, f"{copy.site}/staging({name})", source, result, spans.select(staged))
        if copy.fills and len(holed := np.flatnonzero(covered[layout.first_replicas()] < result.sizes)):
            offsets, sizes = np.full((len(holed), 1), result.offset), result.sizes[holed, None]
            zeroing = Calls(
                copy.site, _ZERO, (result.buffer,), result.tiles[holed], offsets, sizes, (result.stride,)
            )
            self.before.append(zeroing)

    def _stage(self, site: str, name: str, source: Place, result: Place, spans: Spans) -> None:
        """Sends the words that cover each span to a buffer beside the result, then picks the span out."""
        spans = spans.select(np.argsort(spans.destination, kind="stable"))
        lead = spans.source_offset % WORD
        sizes = round_up(lead + (spans.rows - 1) * spans.source_stride + spans.size, WORD)
        starts = np.cumsum(sizes) - sizes
        starts -= starts[np.searchsorted(spans.destination, spans.destination)]
        room = np.full(len(result.tiles), round_up(int((starts + sizes).max()), PANEL_BYTES))
        self.buffers[name] = Buffer(result.value.operation, "transient", result.tiles, room)
        staging = evolve(result, buffer=name, offset=0, stride=0)
        first, rows = spans.source_offset - lead, np.ones_like(sizes)
        covering = evolve(spans, source_offset=first, destination_offset=starts, size=sizes, rows=rows)
        self.transfers.append(_transfers(site, source, staging, covering))
        self.after.append(_local(site, staging, result, evolve(spans, source_offset=starts + lead)))


def pairing_of(copy: Copy, name: str, places: dict[str, Place], geometry: GeometryCache) -> Pairing:
    source, result = places[name].value, places[copy.site].value
    return geometry.pair(source.layout, result.layout, copy.windows[name], BYTES[source.precision])


def is_local(pairing: Pairing, source: Place, result: Place) -> bool:
    """Whether every piece stays on its tile. The last piece alone usually settles it."""
    return result.value.layout.replicas == 1 and all(
        np.array_equal(source.tiles[pieces[0]], result.tiles[pieces[1]])
        for pieces in (pairing.pieces[:, -1:], pairing.pieces)
    )


def _replicas(place: Place, owners: Ints) -> Ints:
    """A row of tiles for each of `owners`."""
    layout = place.value.layout
    return place.tiles[np.add.outer(owners, np.arange(layout.replicas) * layout.stride("x"))]


def _transfers(site: str, source: Place, result: Place, spans: Spans, is_repeated: bool = False) -> Transfers:
    """A transfer for each row of each span, or several if that is too long.

    A few long unicasts leave lanes idle. In a loop, shorter ones are worth their place in the tables.
    """
    longest, tail = TRANSFER_WORDS * WORD, 0
    if is_repeated and result.value.layout.replicas == 1:
        longest = min(longest, max(_SHORTEST, round_up(int(result.sizes.max()) // _TURNS, PANEL_BYTES)))
        tail = min(
            SMALLEST_PRICE * WORD, TRANSFER_WORDS * WORD - longest
        )  # So much joins the part before it.
    parts = np.maximum(1, ceil_div(spans.size - tail, longest))
    span, nth = enumerate_runs(spans.rows * parts)
    row, part = np.divmod(nth.astype(np.int32), parts.astype(np.int32)[span])
    receives = np.bincount(spans.destination) > 0

    def offsets(first: Ints, stride: Ints) -> Ints:
        at: Ints = first.astype(np.int32)[span] + row * stride.astype(np.int32)[span] + part * longest
        return at

    return Transfers(
        site,
        source.buffer,
        result.buffer,
        receivers=_replicas(result, np.flatnonzero(receives)).astype(np.int16),
        sender=source.tiles.astype(np.int16)[spans.source][span],
        audience=(np.cumsum(receives) - 1).astype(np.int16)[spans.destination][span],
        source_offset=offsets(source.offset + spans.source_offset, spans.source_stride),
        destination_offset=offsets(result.offset + spans.destination_offset, spans.destination_stride),
        words=(np.where(part + 1 < parts[span], longest, spans.size[span] - part * longest) // WORD).astype(
            np.int16
        ),
        stride=source.stride,
    )


def _local(site: str, source: Place, result: Place, spans: Spans) -> Calls:
    spans = launches(spans, source.buffer == result.buffer)
    starts = [source.offset + spans.source_offset, result.offset + spans.destination_offset]
    strides = [stride * (spans.rows > 1) for stride in (spans.source_stride, spans.destination_stride)]
    replicas, tiles = result.value.layout.replicas, _replicas(result, spans.destination).ravel()
    offsets = np.column_stack(starts).repeat(replicas, axis=0)
    arguments = np.column_stack([spans.size, spans.rows, *strides]).repeat(replicas, axis=0)
    return Calls(
        site, _COPY, (source.buffer, result.buffer), tiles, offsets, arguments, (source.stride, result.stride)
    )
