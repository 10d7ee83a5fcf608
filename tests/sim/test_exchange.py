"""However the simulator orders a phase's moves, the result is that of its transfers in the order of time."""

import numpy as np
import pytest

from ipubuild.ipu.chip import chip
from ipubuild.ipu.chip.calls import KERNEL_MEMORY
from ipubuild.ipu.kernels.toolchain import link
from ipubuild.ipu.package.program import Phase, Transfers
from ipubuild.ipu.sim import exchange, native
from ipubuild.ipu.sim.dispatch import Dispatch
from ipubuild.ipu.sim.sandbox import Sandbox
from ipubuild.ipu.sim.settings import Settings, instruction_sets
from ipubuild.ipu.sim.work import run_in_sandbox

TILES, SENDS, ITERATION = 6, 40, 2


def random_transfers(random, source, destination, stride):
    """Some receives adjoin, and some have a gap between them."""
    receivers = random.permutation(TILES).reshape(-1, random.choice([1, 2, 3]))
    words = random.choice([1, 8, 8, 50], SENDS)
    offsets = np.cumsum(words + 4 * (random.random(SENDS) < 0.3)) - words
    columns = [random.integers(TILES, size=SENDS), np.sort(random.integers(len(receivers), size=SENDS))]
    columns += [random.permutation(SENDS), random.integers(500, size=SENDS), offsets, words]
    shuffled = np.array(columns, np.int16)[:, random.permutation(SENDS)]
    return Transfers(source, destination, stride, receivers, *shuffled, np.zeros(SENDS, bool))


def one_by_one(phase, tiles):
    sends = [(each, row) for each in phase.transfers for row in range(SENDS)]
    for each, row in sorted(sends, key=lambda send: send[0].time[send[1]]):
        source = each.sources[row] + ITERATION * each.stride - chip.BASE
        data = tiles[each.sender[row], source:][: each.sizes[row]].copy()
        start = each.destinations[row] - chip.BASE
        tiles[each.receivers[each.audience[row]], start : start + len(data)] = data


@pytest.mark.parametrize(
    "source, stride, is_ordered",
    [(0x70000, 64, False), (0xA0000, 0, True), (0x80000, 0x10000, True)],
    ids=["apart", "sends what it receives", "does so in a later iteration"],
)
@pytest.mark.parametrize("cpu", ["wasm", *instruction_sets()[:1]])
def test_a_phase_moves_what_its_transfers_say(monkeypatch, source, stride, is_ordered, cpu):
    monkeypatch.setattr("ipubuild.ipu.sim.dispatch._TASK_BYTES", 1)
    monkeypatch.setattr("ipubuild.ipu.sim.threads._THREAD_BYTES", 1)
    random, sandbox = (
        np.random.default_rng(0),
        Sandbox(link({}).code, TILES, 1 << 16, Settings("wasm", 3, 60)),
    )
    tiles = sandbox.bytes[KERNEL_MEMORY:][: TILES * chip.TILE_BYTES].reshape(TILES, -1)
    for _ in range(8):
        tables = (
            random_transfers(random, 0x60000, 0xA0000, 0),
            random_transfers(random, source, 0xC0000, stride),
        )
        tiles[:] = expected = random.integers(256, size=tiles.shape, dtype=np.uint8)
        one_by_one(phase := Phase("phase", tables), expected)
        moves = exchange.moves(phase, ITERATION + 1)
        rounds = [(exchange.MoveStep(sandbox, phase.site, each), ITERATION) for each in moves]
        if cpu == "wasm":
            run_in_sandbox(sandbox, rounds)
        else:
            built = native._built(frozenset(), cpu)[0]
            Dispatch(sandbox, native.Library(built.work, built.move, {}), rounds).run()
        assert np.array_equal(tiles, expected) and moves[0].is_ordered == is_ordered
