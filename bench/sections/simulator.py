"""The simulator beside the last release's, and beside ONNX Runtime in FP32 on the same cores."""

import json
import shutil
from functools import partial
from importlib.util import find_spec
from statistics import median

import numpy as np
from PIL import Image

from bench import exports, inference
from bench.measure import DOIT, heading, row, timed, timed_output
from bench.release import CHECKOUT, COMMIT, in_turn, release
from ipubuild.core.host import cores

PROMPT = [6403, 1980, 253, 655]  # "Once upon a time"
FIRST = "`load` and the first run"


def run(folder, options):
    siglip(folder, options)
    heading("Model", "Measure", "Simulator, s", "ONNX Runtime, s", "Ratio")
    random = np.random.default_rng(0)
    ids = random.integers(1000, 20_000, (16, 128))
    texts = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    pixels = {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32)}
    for export, inputs in (exports.BERT, texts), (exports.RESNET, pixels), (exports.SMOL, {"prompt": PROMPT}):
        beside_onnx_runtime(export, inputs, folder / export.name, options.runs)


def siglip(folder, options):
    """Each version runs the package that it built."""
    image, name = folder / "image.png", options.rule.stem
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)).save(image)
    commands, loads = [], []
    for version in CHECKOUT, release():
        project = folder / version.name
        shutil.copytree(version.root / "rules", project / "rules")
        shutil.copy(version.root / "dodo.py", project)
        timed([*version.doit, f"build:{name}"], project)
        package = project / f"build/{name}/{name}.ipupkg"
        commands.append(partial(timed, [*version.cli, "run", package, image, "-o", "out.npy"], project))
        loads.append((version.python, package, image))
    heading(f"One image through `{name}`", "Checkout, s", f"{COMMIT}, s", "Ratio")
    ours, theirs = in_turn(options.runs, *commands)
    row("`ipubuild run`, from start to exit", ours, theirs, ours / theirs)
    for measure, ours, theirs in zip(
        (FIRST, "a later run"), *first_and_later(options.runs, loads), strict=True
    ):
        row(measure, ours, theirs, ours / theirs)


def beside_onnx_runtime(export, inputs, project, runs):
    if not (has_peer := find_spec("onnxruntime")) or not export.project(project):
        row(export.title, exports.UNAVAILABLE if has_peer else "onnxruntime is not installed", "", "", "")
        return
    timed([*DOIT, "build:t"], project)
    np.savez(file := project / "inputs.npz", **inputs)
    loads = [(CHECKOUT.python, project / model, file) for model in ("build/t/t.ipupkg", "model/model.onnx")]
    measures = FIRST, "a later run"
    if "prompt" in inputs:
        measures = (
            "`load` and the first `generate`",
            f"a later one, of {len(PROMPT)} + {inference.TOKENS} tokens",
        )
    for measure, ours, theirs in zip(measures, *first_and_later(runs, loads), strict=True):
        row(export.title, measure, f"{ours:.3f}", f"{theirs:.3f}", ours / theirs)
    shutil.rmtree(project)


def first_and_later(runs, loads):
    """For each Python, model and inputs in turn, the median seconds of a process's first and later runs."""
    later = {each: [] for each in loads}

    def first(python, model, inputs):
        command = [python, "-P", inference.__file__, model, inputs]
        printed = timed_output(command, model.parent, {"CORES": str(cores())})[1]
        seconds, then = json.loads(printed.splitlines()[0])
        later[python, model, inputs].append(then)
        return seconds

    firsts = in_turn(runs, *(partial(first, *each) for each in loads))
    return zip(firsts, map(median, later.values()), strict=True)
