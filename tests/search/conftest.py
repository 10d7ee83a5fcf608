import json
import shutil

import pytest
from projects import Folder

RULE = """
graph = "mlp"
seed = 0
precision = "fp8"
tiles = 16
config = {tokens = 40, width = 128, hidden = 224, layers = 2}
"""
SCALES = {"version": 1, "scales": {"block.up": -4, "block.down": -4}}
POOR = {
    "plans": {"block.up": {"grid": [16, 1, 1], "passes": 2}, "block.down": {"grid": [1, 1, 7], "passes": 2}}
}


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    files = {
        "rules/t.toml": RULE,
        "rules/t.scales.json": json.dumps(SCALES),
        "rules/t.recipe.json": json.dumps(POOR),
    }
    folder = Folder(tmp_path_factory.mktemp("search"), files)
    folder.build(store=folder.root / "cache/store", remote=False)
    return folder


@pytest.fixture
def copy(_built, tmp_path):
    """Makes projects whose target `t` is built, with a recipe that leaves room to improve."""
    return lambda name="project": Folder(shutil.copytree(_built.root, tmp_path / name))
