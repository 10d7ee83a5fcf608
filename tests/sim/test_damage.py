"""The simulator goes through every address, exchange entry and weight: damage is refused, or shows."""

import functools
from random import Random

import numpy as np
import pytest
from attrs import evolve
from compiling import compiled
from damage import save

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import chip
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.package.program import Calls, Phase
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.receives import receives
from ipubuild.ipu.sim.device import Device

GRAPH = mlp.graph(tokens=32, width=64, hidden=128, layers=2)
RECIPE = {"plans": {"block.up": {"grid": [2, 4, 1], "paired": "left"}, "block.down": {"grid": [2, 2, 2]}}}


@functools.cache
def sound():
    return compiled(GRAPH, 8, recipe=RECIPE)


@pytest.fixture
def run(tmp_path):
    """Runs a package from a file whose checksums are good."""

    def through_a_file(package):
        file = save(package, tmp_path / "damaged.ipupkg")
        return Device(read(file)).run(seeds.inputs(GRAPH, 0))["block.0"]

    return through_a_file


def steps(kind):
    return [step for step in sound().package.program.steps if isinstance(step, kind)]


def replacing(old, new):
    package = sound().package
    blocks = [
        evolve(block, steps=tuple(new if step is old else step for step in block.steps))
        for block in package.program.blocks
    ]
    return evolve(package, program=evolve(package.program, blocks=tuple(blocks)))


def changed(table, column, index, change):
    values = getattr(table, column).copy()
    values[index] = change(values[index])
    return evolve(table, **{column: values})


def in_phase(phase, **changes):
    """Changes the phase's first table. A column's change is a row and a function."""
    first, *rest = phase.transfers
    for name, change in changes.items():
        is_column = isinstance(change, tuple)
        first = (
            changed(first, name, *change)
            if is_column
            else evolve(first, **{name: change(getattr(first, name))})
        )
    return replacing(phase, evolve(phase, transfers=(first, *rest)))


def loading(**changes):
    package = sound().package
    *others, last = package.program.weights
    for name, change in changes.items():
        last = changed(last, name, 0, change)
    return evolve(package, program=evolve(package.program, weights=(*others, last)))


def is_noticed(run, package):
    try:
        return not np.array_equal(run(package), sound().run()["block.0"])
    except BuildError as error:
        return str(error).startswith("Refused")


def test_an_undamaged_package_comes_through_the_same(run):
    assert not is_noticed(run, sound().package)


def test_every_operand_of_every_step_matters(run):
    random = Random(0)
    for calls in steps(Calls):
        for operand in range(calls.addresses.shape[1]):
            at = random.randrange(len(calls.tile)), operand
            damaged = changed(calls, "addresses", at, lambda address: address + 32)
            assert is_noticed(run, replacing(calls, damaged)), (calls.site, at)


@pytest.mark.parametrize("column", ["source_offset", "destination_offset"])
def test_every_phase_matters(run, column):
    random = Random(0)
    for phase in steps(Phase):
        row = random.randrange(len(phase.transfers[0].sender))
        assert is_noticed(run, in_phase(phase, **{column: (row, lambda at: at + 2)})), (phase.site, row)


@pytest.mark.parametrize("layer", ["block.0", "block.1"])
def test_weights_matter(run, layer):
    package = sound().package
    blob = package.weights[layer].copy()
    blob[1001] ^= 0x80
    assert is_noticed(run, evolve(package, weights=package.weights | {layer: blob}))


def test_every_column_of_a_load_table_matters(run):
    assert is_noticed(run, loading(address=lambda address: address + 8))
    assert is_noticed(run, loading(offset=lambda offset: offset + 32))
    assert is_noticed(run, loading(size=lambda size: size - 32))
    assert is_noticed(run, loading(tile=lambda tile: tile ^ 1))


@pytest.mark.parametrize("column", ["offset", "size", "count"])
def test_a_shard_that_leaves_its_blob_is_refused(run, column):
    with pytest.raises(BuildError, match="do not match their table"):
        run(loading(**{column: lambda _: 30_000}))


def test_memory_that_nothing_wrote_reads_as_nan(run):
    gelu = next(calls for calls in steps(Calls) if calls.kernel.name == "gelu")
    assert np.isnan(run(replacing(gelu, changed(gelu, "addresses", (0, 0), lambda _: 0xC0000)))).any()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"source": lambda _: chip.END - 4}, "a send leaves the tile"),
        ({"destination": lambda _: chip.BASE - 8}, "a receive leaves the tile"),
        ({"source": lambda address: address + 2}, "a send is misaligned"),
        ({"stride": lambda stride: stride + 2}, "a send is misaligned"),
        ({"destination": lambda address: address + 2}, "a receive is misaligned"),
        ({"destination": lambda _: chip.CODE_START}, "shares an element with code"),
        ({"words": (0, lambda _: chip.TRANSFER_WORDS + 2)}, "too long"),
    ],
)
def test_a_transfer_that_the_chip_could_not_make_is_refused(run, changes, complaint):
    with pytest.raises(BuildError, match=f"Refused: .*tile 0: .*{complaint}"):
        run(in_phase(steps(Phase)[1], **changes))


@pytest.mark.parametrize("column", ["sender", "audience", "receivers"])
def test_a_transfer_to_or_from_nowhere_is_refused(run, column):
    with pytest.raises(BuildError, match=f"has a {column} out of range"):
        run(in_phase(steps(Phase)[1], **{column: (0, lambda _: 8)}))


def test_refilling_shows_a_read_of_a_buffer_whose_life_has_ended():
    package, inputs = sound().package, seeds.inputs(GRAPH, 0)
    right = Device(package).run(inputs)["block.0"]
    assert np.array_equal(Device(package, refill=True).run(inputs)["block.0"], right)
    for name in "x", "block.gelu:gelu":
        symbols = [
            evolve(each, last=each.first) if each.name == name else each for each in package.program.symbols
        ]
        short_lived = evolve(package, program=evolve(package.program, symbols=tuple(symbols)))
        assert np.array_equal(Device(short_lived).run(inputs)["block.0"], right)
        assert np.isnan(Device(short_lived, refill=True).run(inputs)["block.0"]).all()


@pytest.mark.parametrize(
    "formula", ["__import__('os')", "rows ** rows", "gelu(rows)", "nothing", "(" * 300, "1 << 99"]
)
def test_a_kernel_with_a_senseless_formula_is_refused(run, formula):
    calls = steps(Calls)[0]
    with pytest.raises(BuildError, match=r"the formula .* is not valid"):
        run(replacing(calls, evolve(calls, kernel=evolve(calls.kernel, cycles=formula))))


def test_a_paired_send_needs_receivers_in_whole_pairs(run):
    phase = next(phase for phase in steps(Phase) if phase.transfers[0].receivers.shape[1] == 1)
    with pytest.raises(BuildError, match="lacks its partner"):
        run(in_phase(phase, paired=(0, lambda _: True)))


def test_a_gemm_may_not_write_to_the_element_of_its_left_operand(run):
    gemm = next(calls for calls in steps(Calls) if calls.kernel.kind == "gemm")
    damaged = changed(gemm, "addresses", 0, lambda row: [0xC0000, row[1], 0xC4000])
    with pytest.raises(BuildError, match="share a memory element"):
        run(replacing(gemm, damaged))


def test_an_image_past_the_loaders_limit_is_refused(run):
    with pytest.raises(BuildError, match="passes the loader's limit"):
        run(loading(address=lambda _: chip.LOAD_LIMIT - 8))


def test_tables_past_the_cap_are_refused(run):
    package = sound().package
    *blocks, last = package.program.blocks
    busiest = max(steps(Phase), key=lambda phase: len(receives(phase).tile))
    longer = evolve(last, steps=(*last.steps, *[busiest] * 2000))
    with pytest.raises(BuildError, match=r"more than (16,384 fragments|81,920 B)"):
        Device(evolve(package, program=evolve(package.program, blocks=(*blocks, longer))))
