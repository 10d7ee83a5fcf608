"""The `ipubuild` command."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import save_picture
from PIL import Image
from projects import Folder

from ipubuild import cli

RULES = Path(__file__).parents[2] / "rules"


@pytest.fixture
def ipubuild(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert cli.main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def package(built):
    return built.root / "build/vit/vit.ipupkg"


def test_init_writes_this_repositorys_rules_without_their_locks(ipubuild):
    ipubuild("init", "new")
    wanted = [
        file
        for file in RULES.iterdir()
        if file.name.endswith((".toml", "scales.json", "means.json", "recipe.json"))
    ]
    ours = {file.name: file.read_bytes() for file in wanted}
    assert {file.name: file.read_bytes() for file in Path("new/rules").iterdir()} == ours


def test_init_for_commands_writes_a_project_that_passes_its_gate(ipubuild):
    ipubuild("init", "--commands", "new")
    project = Folder(Path("new").absolute())
    assert [file.name for file in project.root.glob("rules/*")] == ["hello.toml"]
    project.doit("build:hello", "lock:hello", "gate", "joint=+")
    assert project.read("build/hello/greeting.txt") == "HELLO,+WORLD.\n"


def test_the_version_is_ahead_of_every_release(capsys):
    """The first release was 0.1.0, and each has left a folder of what it wrote."""
    releases = list(RULES.parent.glob("tests/release/*/facts.json"))
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    major, minor, _ = map(int, capsys.readouterr().out.removeprefix("ipubuild ").split("."))
    assert (major, minor) > (0, len(releases)) >= (0, 1), "Raise the version in pyproject.toml."


def test_init_replaces_nothing(ipubuild):
    Path("rules").mkdir()
    for name in ("dodo.py", ".gitignore", "rules/vit.toml"):
        Path(name).write_text("# mine")
    assert "return ipubuild.tasks()" in ipubuild("init")
    assert Path("dodo.py").read_text() == Path("rules/vit.toml").read_text() == "# mine"
    assert not Path("rules/vit.scales.json").exists()


def test_inspect(ipubuild, package):
    facts = json.loads(ipubuild("inspect", package, "--json"))
    assert facts["tiles"] == 64
    assert f"{facts['peak_tile_bytes']:,} of 638,976 B" in ipubuild("inspect", package)
    assert f"{facts['modelled_cycles']:,} modelled" in ipubuild("inspect", package)
    qkv = next(row for row in facts["operations"] if row["name"] == "encoder.qkv")
    assert (qkv["operator"], qkv["module"], qkv["runs"]) == ("gemm", "encoder.{0..2}/qkv", 3)
    assert "  encoder.{0..2}\n" in ipubuild("inspect", package, "--by", "module", "--all")


def test_images_and_their_pixel_values_give_the_same_rows(ipubuild, package):
    files = [save_picture(Path(f"{seed}.png"), seed) for seed in range(2)]
    resized = np.stack([Image.open(file).resize((28, 28), Image.Resampling.BICUBIC) for file in files])
    np.save("pixels.npy", (resized.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32))
    ipubuild("run", package, *files, "pixels.npy", "-o", "out.npy")
    rows = np.load("out.npy")
    assert (rows.shape, rows.dtype) == ((4, 144), np.float32)
    assert (rows[:2] == rows[2:]).all()
    assert (rows[0] != rows[1]).any()


@pytest.mark.parametrize(
    ("given", "output", "complaint"),
    [
        ("absent.png", "out.npy", "absent.png cannot be read"),
        ("a.png", "a.png", "is also an input"),
        ("a.png", "no/out.npy", "a folder that exists"),
    ],
)
def test_run_refuses_and_writes_nothing(ipubuild, package, given, output, complaint):
    before = save_picture(Path("a.png")).read_bytes()
    assert complaint in ipubuild("run", package, given, "-o", output, status=2)
    assert [file.read_bytes() for file in Path().iterdir()] == [before]
