"""A phase is checked and priced by audience. That must agree with following every tile's own tables."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip, exchange
from ipubuild.ipu.package import costs
from ipubuild.ipu.package.check import check
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.program import Block, Phase, Program, Transfers

TILES, SOURCE, DESTINATION = 6, 0x90000, 0xA0000


def random_phase(random):
    """Times and addresses are multiples of a transfer's length, so that many adjoin and some collide."""
    tables = []
    for width in random.choice([1, 2, 3], random.integers(1, 4)):
        rows, words = random.integers(1, 5), 4
        receivers = random.permutation(TILES).reshape(-1, width)[:2]
        step = np.arange(rows) * random.integers(1, 3)
        time, offset = (words * (step + random.integers(8)) for _ in range(2))
        columns = [
            random.integers(TILES, size=rows),
            random.integers(2, size=rows) * random.integers(2),
            time,
        ]
        columns += [np.zeros(rows), offset, words + (random.random(rows) < 0.05)]
        columns = (column.astype(np.int16) for column in (receivers, *columns))
        tables.append(Transfers(SOURCE, DESTINATION, 0, *columns, np.zeros(rows, bool)))
    return Phase("phase", tuple(tables))


def tables_of(phase, tile):
    """The tile's sends and receives, each as time, words and address."""
    sent, heard = [], []
    for each in phase.transfers:
        for row, sender in enumerate(each.sender):
            entry = int(each.time[row]), int(each.words[row]), int(each.destination_offset[row])
            sent += [entry] * int(sender == tile)
            heard += [entry] * int(tile in each.receivers[each.audience[row]])
    return sorted(sent), sorted(heard)


def collide(ranges):
    return any(start + length > later for (start, length), (later, _) in pairwise(sorted(ranges)))


def fault(tables):
    if any(collide(entry[:2] for entry in sent) for sent, _ in tables):
        return "on its send lane"
    if any(collide(entry[:2] for entry in heard) for _, heard in tables):
        return "on its receive lane"
    if any(collide((at, words) for _, words, at in heard) for _, heard in tables):
        return "two receives overlap"
    return None


def test_refusals_tables_and_cycles_are_those_of_each_tile():
    random, seen = np.random.default_rng(0), Counter()
    for _ in range(400):
        phase = random_phase(random)
        edges = (chip.CODE_START + index * chip.ELEMENT for index in range(3))
        program = Program(TILES, *edges, (Block("", 1, (phase,)),), (), (), Host())
        tables = [tables_of(phase, tile) for tile in range(TILES)]
        seen[complaint := fault(tables)] += 1
        if complaint:
            with pytest.raises(BuildError, match=complaint):
                check(program)
            continue
        check(program)
        usage, last = costs.table_usage(phase, TILES), 0
        for tile, (sent, heard) in enumerate(tables):
            continuing = sum(at + words == later for (_, words, at), (_, _, later) in pairwise(heard))
            size = chip.round_up(8 + 8 * len(sent) + 12 * len(heard) - 4 * continuing, 8)
            assert usage[:2, tile].tolist() == [size, len(sent) + len(heard)]
            last = max([last, *(time + 22 + exchange.latency(tile) for time, _, _ in heard)])
            # These are booked closer than their price, as an earlier release would.
            last = max(last, 22 * len(sent) + 52, bool(heard) * (22 * len(heard) + exchange.latency(tile)))
        assert costs.phase_cycles(phase) == exchange.BARRIER + last
    assert len(seen) == 4 and min(seen.values()) > 20
