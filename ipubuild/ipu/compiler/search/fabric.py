"""The fabric-load model, which scores a relabelling of the tiles without scheduling anything.

A transfer's price loads its sender's lane, its receivers' lanes, and the memory elements that it reads and
writes. Loads follow their tiles wherever those go, so a permutation can gain only through pairing.
"""

import numpy as np
from attrs import frozen

from ipubuild.ipu.chip import chip
from ipubuild.ipu.chip.chip import Ints, total_by
from ipubuild.ipu.chip.exchange import pairable, price
from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.low.ir import Exchange, Low, Transfers

_SEND, _RECEIVE, _FIRST_ELEMENT = range(3)
_RESOURCES = _FIRST_ELEMENT + chip.TILE_BYTES // chip.ELEMENT

Score = tuple[int, float]  # The largest load, then how unevenly the lanes are loaded.


@frozen
class _Uses:
    """An entry for each resource that each transfer loads. A cell is one resource of one of `owners`."""

    transfer: Ints
    cell: Ints
    owners: int

    def loads(self, words: Ints) -> Ints:
        cells = total_by(self.cell, words[self.transfer], self.owners * _RESOURCES)
        return cells.reshape(self.owners, _RESOURCES)


@frozen
class _Multicast:
    """A copy's transfers: what they load, by sender and by audience, and which of them are pairable."""

    copy: Transfers
    sent: _Uses
    heard: _Uses
    pairable: Ints

    def loads(self, words: Ints) -> Ints:
        loads = self.sent.loads(words)
        loads[self.copy.receivers] += self.heard.loads(words)[:, None]
        return loads


class Fabric:
    def __init__(self, low: Low, placement: Placement) -> None:
        self._tiles = low.tiles
        self._phases: list[tuple[int, Ints, list[_Multicast]]] = []
        for block in low.blocks:
            for step in block.steps:
                if isinstance(step, Exchange):
                    copies = [_addressed(copy, placement, low.tiles) for copy in step.copies]
                    loads = np.sum([each.loads(price(each.copy.words)) for each in copies], axis=0)
                    multicasts = [each for each in copies if each.pairable.any()]
                    self._phases.append((block.count, loads, multicasts))
        self._unpaired = [_score(loads) for _, loads, _ in self._phases]

    def score(self, mapping: Ints) -> Score:
        """`mapping[t]` is where tile t goes.

        Each phase counts the lower of its paired and unpaired scores.
        """
        at = np.full(self._tiles + 1, self._tiles)
        at[mapping] = np.arange(self._tiles)
        partner = at[mapping ^ 1]
        total = np.zeros(2)
        for (count, loads, multicasts), unpaired in zip(self._phases, self._unpaired, strict=True):
            savings = [saving for each in multicasts if (saving := self._saving(each, partner)) is not None]
            total += count * np.array(min(unpaired, _score(loads - sum(savings))) if savings else unpaired)
        return int(total[0]), float(total[1])

    def _saving(self, multicast: _Multicast, partner: Ints) -> Ints | None:
        copy = multicast.copy
        audience_of = np.full(self._tiles + 1, -1)
        audience_of[copy.receivers] = audiences = np.arange(len(copy.receivers))[:, None]
        whole = (audience_of[partner[copy.receivers]] == audiences).all(axis=1)
        if not whole.any():
            return None
        paired = multicast.pairable & whole[copy.audience] & (partner[copy.sender] < self._tiles)
        halves = copy.words // 2 * paired
        saving = multicast.loads(halves)
        saving[:, _SEND] -= total_by(partner[copy.sender], halves, self._tiles + 1)[:-1]
        return saving


def _addressed(copy: Transfers, placement: Placement, tiles: int) -> _Multicast:
    source = placement.slots[copy.source].address + copy.source_offset
    destination = placement.slots[copy.destination].address + copy.destination_offset
    able = pairable(copy.words, source | destination) & (copy.receivers.shape[1] % 2 == 0)
    size = chip.WORD * copy.words.astype(np.int64)
    sent = _uses(copy.sender, tiles, _SEND, source, size)
    return _Multicast(
        copy, sent, _uses(copy.audience, len(copy.receivers), _RECEIVE, destination, size), able
    )


def _uses(owner: Ints, owners: int, lane: int, address: Ints, size: Ints) -> _Uses:
    resources = [np.full(len(owner), lane)]
    for byte in (0, np.minimum(size - 1, chip.ELEMENT), size - 1):  # A transfer meets three elements at most.
        start = chip.element_span(address + byte, address + byte + 1)[0]
        resources.append(_FIRST_ELEMENT + (start - chip.BASE) // chip.ELEMENT)
    is_new = np.diff(resources, axis=0, prepend=-1) != 0
    cells = owner.astype(np.int64) * _RESOURCES + resources
    return _Uses(is_new.nonzero()[1], cells[is_new], owners)


def _score(loads: Ints) -> Score:
    lanes = loads[:, :_FIRST_ELEMENT]
    return int(loads.max()), int(np.square(lanes).sum()) / int(lanes.sum())
