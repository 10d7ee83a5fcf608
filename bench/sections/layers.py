"""Cold builds of one vision transformer at two depths, in turn. Only the weights grow with the depth."""

import json
import shutil
from collections import Counter
from pathlib import Path
from statistics import median

from bench.measure import DOIT, heading, row, timed
from bench.project import empty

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
    empty(root)
    whole = timed([*DOIT, "build:t"], root)
    seconds = Counter()
    for stage in json.loads((root / "build/last-run.json").read_text())["stages"]:
        seconds[stage["name"].split("/")[1]] += stage["seconds"]
    return *(sum(seconds[name] for name in names) for names in GROUPS.values()), whole


def run(folder, options):
    shutil.copy(Path(__file__).parents[2] / "examples/cc/dodo.py", folder)
    (folder / "rules").mkdir()
    heading("Layers", "Graph to schedule, s", "Weights stages in all, s", "Cold build, s")
    found = {layers: [] for layers in (6, 60)}
    for _ in range(options.runs):
        for layers, runs in found.items():
            (folder / "rules/t.toml").write_text(RULE.format(layers=layers))
            runs.append(cold(folder))
    shallow, deep = (list(map(median, zip(*runs, strict=True))) for runs in found.values())
    for layers, seconds in zip(found, (shallow, deep), strict=True):
        row(layers, *seconds)
    row("Ratio", *(more / fewer for fewer, more in zip(shallow, deep, strict=True)))
