"""A short run of the package fuzzer, and what longer ones found. ci/fuzz.py runs it for longer."""

import damage
import pytest
from attrs import evolve
from compiling import compiled

from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.package.program import Block, Port
from ipubuild.ipu.package.read import read


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    sound = compiled(mlp.graph(tokens=8, width=32, hidden=64, layers=2), 4).package
    return damage.save(sound, tmp_path_factory.mktemp("sound") / "sound.ipupkg")


def test_any_accident_is_refused(package, tmp_path):
    assert damage.refusal(package, read(package)) is None
    for refusal in damage.trials(package, tmp_path / "torn.ipupkg", damage.torn, range(200)):
        assert "torn.ipupkg is not a usable package" in refusal


def test_a_malformed_package_is_refused_or_runs(package, tmp_path):
    refusals = list(damage.trials(package, tmp_path / "resealed.ipupkg", damage.resealed, range(120)))
    assert None in refusals  # So the mutants get past the checksums, and some reach each later check.
    assert any(refusal and refusal.startswith("Refused") for refusal in refusals)


def with_ports(program, **changes):
    def changed(block):
        steps = [evolve(step, **changes) if isinstance(step, Port) else step for step in block.steps]
        return evolve(block, steps=tuple(steps))

    return tuple(map(changed, program.blocks))


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        (lambda program: (*program.blocks, Block("idle", 10**5, ())), "a loop's count is out of range"),
        (lambda program: (*program.blocks, *[Block("idle", 4000, ())] * 250), "steps and runs 1,000,0"),
        (lambda program: with_ports(program, direction="in" * 1000), "ininin"),
        (lambda program: with_ports(program, direction="input"), "it has no output"),
        (lambda program: with_ports(program, name="\ud800"), "is not Unicode"),
    ],
)
def test_a_senseless_program_is_refused(package, tmp_path, blocks, complaint):
    sound = read(package)
    senseless = evolve(sound, program=evolve(sound.program, blocks=blocks(sound.program)))
    assert complaint in damage.refusal(damage.save(senseless, tmp_path / "a.ipupkg"), sound)
