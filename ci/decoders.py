"""Builds real decoders, and sets their greedy tokens and their speed beside ONNX Runtime's.

python ci/decoders.py FOLDER ...

Each folder is what `optimum-cli export onnx --task text-generation-with-past` wrote. CI does not run this.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import onnx
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))
import ipubuild
from bench.inference import TOKENS, greedy
from examples import ROOT, require, run
from ipubuild.ipu.models.onnx.reference import onnx_runtime

PROMPTS = ["Once upon a time", "The capital of France is", "def fibonacci(n):"]
RULE = """
model = "model"
onnx = "model.onnx"
precision = "fp16"
generate = { context = 1024, end_tokens = [] }
text.tokenizer = "tokenizer.json"
"""


def timed(function, *arguments):
    started = time.monotonic()
    return function(*arguments), time.monotonic() - started


def packed(project):
    run(sys.executable, "-m", "doit", "build:t", cwd=project)
    stages = json.loads((project / "build/last-run.json").read_text())["stages"]
    return [row["name"] for row in stages if row["outcome"] == "ran" and "/weights/" in row["name"]]


def change_one_layer(file):
    model = onnx.load(file)
    matrices = [each for each in model.graph.initializer if len(each.dims) == 2]
    tensor = matrices[len(matrices) // 2]
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) / 2, tensor.name))
    onnx.save(model, file)


def measure(folder, project):
    model = shutil.copytree(folder, project / "model")
    shutil.copy(ROOT / "examples/chat/dodo.py", project)
    (project / "rules").mkdir()
    (project / "rules/t.toml").write_text(RULE)
    _, cold = timed(packed, project)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    prompts = [tokenizer.encode(each).ids for each in PROMPTS]
    session = onnx_runtime().InferenceSession(model / "model.onnx")
    wanted, theirs = timed(lambda: [greedy(session, each) for each in prompts])
    with ipubuild.load(project / "build/t/t.ipupkg") as package:
        package.generate(prompts[0], 1)  # This loads the device.
        got, ours = timed(lambda: [package.generate(each, TOKENS) for each in prompts])
    require(got == wanted, f"{folder} gives {got}, and ONNX Runtime {wanted}.")
    change_one_layer(model / "model.onnx")
    again, changed = timed(packed, project)
    require(len(again) == 1, f"One changed layer packed {again}.")
    runs = sum(len(each) + TOKENS - 1 for each in prompts)
    print(f"{folder}: cold {cold:.1f} s, one layer changed {changed:.1f} s,", end=" ")
    print(
        f"{runs / ours:.1f} tokens a second, and ONNX Runtime {runs / theirs:.1f} ({ours / theirs:.1f} times)"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit(__doc__):
        with tempfile.TemporaryDirectory() as temporary:
            measure(Path(name), Path(temporary))
