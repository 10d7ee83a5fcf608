import numpy as np
import pytest
from attrs import evolve
from compiling import compiled
from damage import save

from ipubuild.cli import main
from ipubuild.core import codec
from ipubuild.core.declare.stage import Stage
from ipubuild.core.store.blob import inline_blob
from ipubuild.core.tasks.checks import difference
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.package import changes
from ipubuild.ipu.package.program import Calls, Phase
from ipubuild.ipu.registration import Ipu

SIZES = {"tokens": 16, "width": 32, "hidden": 64, "layers": 2}


@pytest.fixture(scope="module")
def made():
    return compiled(mlp.graph(**SIZES), 4)


@pytest.fixture
def diff(tmp_path, capsys, encoded):
    def run(*sides):
        for name, side in zip("ab", sides, strict=True):
            (tmp_path / name).write_bytes(side if isinstance(side, bytes) else encoded(side))
        return main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]), capsys.readouterr().out

    return run


@pytest.fixture
def encoded(tmp_path):
    def encode(package):
        save(package, tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    return encode


def replaced(package, old, new):
    blocks = [
        evolve(block, steps=tuple(new if step is old else step for step in block.steps))
        for block in package.program.blocks
    ]
    return evolve(package, program=evolve(package.program, blocks=tuple(blocks)))


def bumped(column, row):
    column = column.copy()
    column[row] += 8
    return column


def test_exit_codes(made, diff, encoded, tmp_path):
    assert diff(made.package, made.package)[0] == 0
    assert diff(made.package, b"")[0] == 1
    assert diff(made.package, encoded(made.package)[:-1])[0] == 1
    assert diff(b"text", b"text")[0] == 2
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "missing")]) == 2


def test_a_weight_is_traced_to_its_tensor_tile_and_address(made, diff, encoded):
    section = max(made.package.weights)
    scatter = [each for each in made.package.program.weights if section in dict(each.arrays)][-1]
    blob, tensor = made.package.weights[section].copy(), scatter.name
    blob[-1] ^= 1
    start = scatter.address[-1] + list(dict(scatter.arrays)).index(section) * scatter.step
    tile, address = scatter.tile[-1], start + scatter.size[-1] * scatter.count[-1] - 1
    rebuilt = evolve(made.package, weights=made.package.weights | {section: blob})
    damaged = encoded(made.package)[:-1] + blob[-1:].tobytes()
    for other in rebuilt, damaged:
        status, said = diff(made.package, other)
        assert status == 1 and f"tensors: 1 changed, on tile {tile}" in said
        assert f"{tensor} in {section}" in said and f"on tile {tile} at {address:#x}" in said


def test_a_transfer_is_traced_to_its_phase_and_tile(made, diff):
    phase = next(step for step in made.package.program.steps if isinstance(step, Phase))
    first, *rest = phase.transfers
    moved = evolve(first, source_offset=bumped(first.source_offset, -1))
    said = diff(made.package, replaced(made.package, phase, evolve(phase, transfers=(moved, *rest))))[1]
    assert f"exchange phases: 1 changed, on tile {first.sender[-1]}" in said
    assert phase.site in said and f"{first.sources[-1]:#x} -> {moved.sources[-1]:#x}" in said
    assert said.index("modelled cycles") < said.index("unchanged: code") < said.index(phase.site)


def test_symbols_code_and_preparation(made, diff):
    first, *rest = made.package.program.symbols
    program = evolve(made.package.program, symbols=(*rest, evolve(first, address=first.address + 8)))
    other = evolve(made.package, program=program, code=made.package.code + b"\0", preparation={"size": 2})
    said = diff(made.package, other)[1]
    assert f"address {first.address:#x} -> {first.address + 8:#x}" in said
    assert f"order of symbols: {rest[0].name} now comes before {first.name}" in said
    assert f"at offset {len(made.package.code):,}" in said and "size: None -> 2" in said


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_tiles_with_other_rows_are_named(made, seed):
    random = np.random.default_rng(seed)
    step = next(step for step in made.package.program.steps if isinstance(step, Calls))
    rows = random.integers(0, 9, (30, 3))
    edited = np.delete(bumped(rows, (random.integers(30), 1)), random.integers(30, size=seed % 3), axis=0)
    tables = (evolve(step, tile=t[:, 0], addresses=t[:, 1:], arguments=t[:, 1:]) for t in (rows, edited))
    (change,) = changes.of_programs(*(replaced(made.package, step, t).program for t in tables))["calls"]
    expected = [t for t in range(9) if rows[rows[:, 0] == t].tolist() != edited[edited[:, 0] == t].tolist()]
    assert change.tiles.tolist() == expected


def test_the_compilers_stages_are_shown_in_their_own_terms(made, tmp_path):
    other = compiled(mlp.graph(**SIZES | {"hidden": 128}), 4)

    def read(blob):
        (tmp_path / blob.digest).write_bytes(blob.inline)
        return tmp_path / blob.digest

    def shown(function, output, pick):
        sides = ({output: inline_blob(codec.encode(pick(side)), "value")} for side in (made, other))
        return "\n".join(
            difference.of_outputs([Ipu()], Stage("t/s", f"ipubuild.ipu.{function}"), *sides, read, read)
        )

    assert "= parameter(" in shown("stages.graph:build", "", lambda side: side.graph)
    assert "from line" in shown("stages.plan:plan", "mid", lambda side: side.planned.mid)
    assert "B on 4 tiles" in shown("stages.expand:expand", "low", lambda side: side.low)
    assert "exchange phases: " in shown(
        "stages.schedule:schedule", "program", lambda side: side.package.program
    )
