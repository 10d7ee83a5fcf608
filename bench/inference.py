"""Runs one model again and again in a process of its own, and prints the seconds of its first and later runs.

python bench/inference.py MODEL INPUTS

MODEL is a package or an ONNX file. INPUTS is a .npz file, or an image for a package. If it has a `prompt`, a
run is a greedy continuation of it. The last release runs this file too, so it uses only public names.
"""

import json
import os
import sys
import time
from statistics import median

import numpy as np

TOKENS = 20
SECONDS = 4


def greedy(session, prompt):
    """It takes the prompt a token at a time, as a package does."""
    caches = [each for each in session.get_inputs() if each.name.startswith("past")]
    pasts = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in caches}
    ids, taken = [*prompt], [each.name for each in session.get_inputs()]
    for at in range(len(prompt) + TOKENS - 1):
        step = {"input_ids": [[ids[at]]], "attention_mask": [[1] * (at + 1)], "position_ids": [[at]]} | pasts
        logits, *presents = session.run(None, {name: np.asarray(step[name]) for name in taken})
        pasts = dict(zip(pasts, presents, strict=True))
        ids += [int(logits.argmax())] * (at + 1 == len(ids))
    return ids[len(prompt) :]


def on_onnx_runtime(file, inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["CORES"])
    session, arrays = onnxruntime.InferenceSession(file, options), dict(np.load(inputs))
    if "prompt" in arrays:
        return lambda: greedy(session, arrays["prompt"].tolist())
    return lambda: session.run(None, arrays)


def on_simulator(file, inputs):
    import ipubuild

    model = ipubuild.load(file)
    if not inputs.endswith(".npz"):
        return lambda: model.images(inputs)
    arrays = dict(np.load(inputs))
    if "prompt" in arrays:
        return lambda: model.generate(arrays["prompt"], TOKENS)
    return lambda: model.run(arrays)


if __name__ == "__main__":
    file, inputs = sys.argv[1:]
    times = [time.monotonic()]
    run = (on_onnx_runtime if file.endswith(".onnx") else on_simulator)(file, inputs)
    while len(times) < 3 or times[-1] - times[1] < SECONDS:
        run()
        times.append(time.monotonic())
    first, *later = np.diff(times)
    print(json.dumps([first, median(later)]))
