"""Cold builds of one vision transformer at two depths: planning should not grow, and weights linearly."""

import json
import shutil
from collections import Counter
from pathlib import Path
from statistics import median

from bench.measure import DOIT, heading, row, timed

RULE = """graph = "siglip"
seed = 0
precision = "fp16"
tiles = 1472

[config]
image_size = 224
patch_size = 16
hidden_size = 512
intermediate_size = 2048
num_attention_heads = 8
num_hidden_layers = {layers}
"""
GROUPS = {"planning": ("graph", "plan", "expand", "place", "schedule"), "weights": ("weights",)}


def cold(root):
    shutil.rmtree(root / "cache", ignore_errors=True)
    whole = timed([*DOIT, "build:t"], root)
    seconds = Counter()
    for stage in json.loads((root / "build/last-run.json").read_text())["stages"]:
        seconds[stage["name"].split("/")[1]] += stage["seconds"]
    return *(sum(seconds[name] for name in names) for names in GROUPS.values()), whole


def run(folder, options):
    shutil.copy(Path(__file__).parents[2] / "examples/cc/dodo.py", folder)
    (folder / "rules").mkdir()
    heading("Layers", "Graph to schedule, s", "Weights stages in all, s", "Cold build, s")
    for layers in 6, 60:
        (folder / "rules/t.toml").write_text(RULE.format(layers=layers))
        row(layers, *map(median, zip(*(cold(folder) for _ in range(options.runs)), strict=True)))
