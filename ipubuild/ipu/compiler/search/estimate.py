"""A coarse count of cycles: kernels by their formulas, and each exchange by its busiest lane."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from attrs import field, frozen

from ipubuild.ipu.chip import chip, cycles, exchange, formulas
from ipubuild.ipu.chip.chip import Ints
from ipubuild.ipu.compiler.geometry_cache import GeometryCache
from ipubuild.ipu.compiler.low import computes
from ipubuild.ipu.compiler.low.batches import batches
from ipubuild.ipu.compiler.low.buffers import Place, allocate
from ipubuild.ipu.compiler.low.copies import is_local, pairing_of
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Probe


class _Cost(NamedTuple):
    """Each tile's cycles `before` an exchange and `after` it. With no exchange, there is no barrier."""

    before: Ints
    exchange: int = 0
    after: Ints | int = 0


@frozen
class Estimator:
    """It keeps what each step cost when it first met it, so an edit is priced only where it has an effect."""

    geometry: GeometryCache
    _first: dict[str, tuple[object, _Cost]] = field(factory=dict, init=False)

    def cycles(self, mid: Mid) -> int:
        _, places = allocate(mid)
        total = 0
        for region in mid.regions:
            clocks = np.zeros(mid.tiles, np.int64)
            for batch in batches(region.body, places):
                if isinstance(batch, Probe):
                    continue
                cost = self._cost(batch, places, mid.tiles)
                clocks += cost.before
                if cost.exchange:
                    clocks[:] = clocks.max() + cost.exchange
                clocks += cost.after
            total += region.count * int(clocks.max())
        return total

    def _cost(self, batch: list[Copy] | Compute, places: dict[str, Place], tiles: int) -> _Cost:
        steps: Sequence[Copy | Compute] = batch if isinstance(batch, list) else [batch]
        given = (
            tiles,
            steps,
            [places[name].value for step in steps for name in (*step.operands, *step.results)],
        )
        if (first := self._first.get(steps[0].site)) and first[0] == given:
            return first[1]
        if isinstance(batch, list):
            cost = _copies(batch, places, self.geometry, tiles)
        else:
            cost = _calls(batch, places, tiles)
        self._first.setdefault(steps[0].site, (given, cost))
        return cost


def _calls(compute: Compute, places: dict[str, Place], tiles: int) -> _Cost:
    calls = computes.lower(compute, places)
    prices = formulas.priced(calls.kernel, calls.arguments, np.full(calls.offsets.shape, chip.INTERLEAVED))
    return _Cost(chip.total_by(calls.tile, prices, tiles))


def _copies(batch: list[Copy], places: dict[str, Place], geometry: GeometryCache, tiles: int) -> _Cost:
    sending, receiving, zeroing, local = np.zeros((4, tiles + 1), np.int64)
    for copy in batch:
        result = places[copy.site]
        layout, covered = result.value.layout, 0 * result.sizes
        first = layout.first_replicas()
        paired = layout.replicas > 1 and _in_pairs(result.tiles, first, tiles)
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
        if copy.fills and (is_holed := covered < result.sizes).any():
            zeroing[result.tiles] += is_holed * cycles.copy(result.sizes, 1, 0)
    if busiest := max(sending.max(), receiving.max()):
        busiest += exchange.BARRIER + exchange.latency(np.flatnonzero(receiving)).max()
    return _Cost(zeroing[:-1], int(busiest), local[:-1])


def _in_pairs(tiles: Ints, audiences: Ints, device: int) -> bool:
    audience_of = np.full(device + 1, -1)
    audience_of[tiles] = audiences
    return bool((audience_of[tiles ^ 1] == audiences).all())
