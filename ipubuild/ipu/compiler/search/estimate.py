"""A coarse count of cycles: kernels by their formulas, and each exchange by its busiest lane."""

import numpy as np

from ipubuild.ipu.chip import chip, cycles, exchange, formulas
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low import computes
from ipubuild.ipu.compiler.low.batches import batches
from ipubuild.ipu.compiler.low.buffers import Place, allocate
from ipubuild.ipu.compiler.low.copies import is_local, pairing_of
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid


def estimate(mid: Mid, geometry: GeometryCache) -> int:
    _, places = allocate(mid)
    total = 0
    for region in mid.regions:
        clocks = np.zeros(mid.tiles, np.int64)
        for batch in batches(region.body, places):
            if isinstance(batch, list):
                _copies(batch, places, geometry, clocks)
            elif isinstance(batch, Compute):
                calls = computes.lower(batch, places)
                addresses = np.full(calls.offsets.shape, chip.INTERLEAVED)
                prices = formulas.priced(calls.kernel, calls.arguments, addresses)
                clocks += chip.total_by(calls.tile, prices, mid.tiles)
        total += region.count * int(clocks.max())
    return total


def _copies(batch: list[Copy], places: dict[str, Place], geometry: GeometryCache, clocks: Ints) -> None:
    sending, receiving, local = np.zeros((3, len(clocks) + 1), np.int64)
    for copy in batch:
        result = places[copy.site]
        layout, covered = result.value.layout, 0 * result.sizes
        first = layout.first_replicas()
        paired = layout.replicas > 1 and _in_pairs(result.tiles, first, len(clocks))
        for name in copy.operands:
            source = places[name]
            pairing = pairing_of(copy, name, places, geometry)
            covered += pairing.covered[first]
            if is_local(pairing, source, result):
                local[result.tiles] += cycles.copy(pairing.covered, 1, 0)
                continue
            halved = pairing.pairable_sent // 2 * paired
            sending[source.tiles] += pairing.sent - halved
            sending[source.tiles ^ 1] += halved
            receiving[result.tiles] += (pairing.received - pairing.pairable_received // 2 * paired)[first]
        clocks[result.tiles] += copy.fills * (covered < result.sizes) * cycles.copy(result.sizes, 1, 0)
    if busiest := max(sending.max(), receiving.max()):
        latency = exchange.latency(np.flatnonzero(receiving)).max()
        clocks[:] = clocks.max() + exchange.BARRIER + latency + busiest
    clocks += local[:-1]


def _in_pairs(tiles: Ints, audiences: Ints, device: int) -> bool:
    audience_of = np.full(device + 1, -1)
    audience_of[tiles] = audiences
    return bool((audience_of[tiles ^ 1] == audiences).all())
