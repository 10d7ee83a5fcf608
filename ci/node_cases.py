"""Runs ONNX's own node tests through real packages, and prints the table of docs/onnx.md.

python ci/node_cases.py [COUNT]    With COUNT, it builds only a seeded sample of those that are not refused.
"""

import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import ipubuild
from ipubuild.init import init
from ipubuild.ipu.models.onnx import importer, reference
from ipubuild.ipu.models.onnx.file import File

TOLERANCE = 2**-8  # Of an element, plus the same of its output's largest. BF16 results get four times this.
PASSED, ROUNDED, WRONG = "passed", "right only for its inputs as FP16 rounds them", "WRONG"
REFUSALS = {
    "operators are not supported": "an operator that is not supported",
    "it has opset": "an opset before 11",
    "the type ": "a quantised type, or strings",
    "holds no values": "an output with no values",
    "nothing to compile": "only integer work, and so none for the device",
    "training mode": "training mode",
    "on the device": "work on device values that only the host can do",
    "does not fit": "a limit of size",
    "beyond FP16's range": "an input that FP16 cannot hold, when it is run",
    "holds a NaN": "an input with a NaN, when it is run",
    "overflows": "an overflow, when it is run",
    "declares it": "an output of another shape than is declared",
    "at most": "a limit of size",
    " node '": "another limit of an operator",
    "not a tensor": "an input that is not a tensor",
}


def arrays(values, given):
    plain = [numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in given]
    return {value.name: each for value, each in zip(values, plain, strict=False)}


def refusal(error):
    return "refused: " + next((cause for words, cause in REFUSALS.items() if words in str(error)), str(error))


def prepare(case):
    """Binds the inputs that give shapes or axes as constants. It raises if the model is still refused."""
    model, inputs = case.model, arrays(case.model.graph.input, case.data_sets[0][0])
    try:
        importer.imported(File(case.name, model, Path), {})
    except ipubuild.BuildError as error:
        if "must be known when compiling" not in str(error):
            raise
        for name, each in inputs.items():
            if each.dtype.kind in "biu" or each.size == 1 or name in ("scales", "roi"):
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(each), name))
    graph, _ = importer.imported(File(case.name, model, Path), {})
    return {node.name: np.asarray(inputs[node.name]) for node in graph.given()}


def agree(got, wanted):
    for name, each in wanted.items():
        tolerance, right = (
            TOLERANCE * (4 if each.dtype.name == "bfloat16" else 1),
            np.atleast_1d(each).astype(float),
        )
        tolerance *= each.dtype.kind not in "biu"
        if each.dtype.kind in "biu" and got[name].dtype != each.dtype:
            return False
        largest = np.abs(right[np.isfinite(right)]).max(initial=0)
        if got[name].shape != right.shape:
            return False
        if not np.allclose(got[name], right, tolerance, tolerance * largest, equal_nan=True):
            return False
    return True


def outcome(case, inputs, package):
    try:
        with ipubuild.load(package) as model:
            got = model.run(inputs)
    except ipubuild.BuildError as error:
        return refusal(error)
    if agree(got, arrays(case.model.graph.output, case.data_sets[0][1])):
        return PASSED
    rounded = {name: x if x.dtype.kind in "biu" else x.astype(np.float16) for name, x in inputs.items()}
    evaluate = reference.evaluator(File(case.name, case.model, Path), {})[0]
    return ROUNDED if agree(got, evaluate(rounded)) else WRONG


def built(cases, root):
    list(init(root))
    for name, case in cases.items():
        onnx.save(case.model, root / f"{name}.onnx")
        (root / f"rules/{name}.toml").write_text(f'onnx = "{name}.onnx"\nprecision = "fp16"\ntiles = 16\n')
    tasks = [f"build:{name}" for name in cases]
    done = subprocess.run([sys.executable, "-m", "doit", *tasks], cwd=root, capture_output=True, text=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr)[-4000:])
    return {name: root / f"build/{name}/{name}.ipupkg" for name in cases}


def main(count=None):
    warnings.simplefilter("ignore")
    cases, outcomes, inputs = {case.name.lower(): case for case in collect_testcases()}, {}, {}
    for name, case in cases.items():
        try:
            inputs[name] = prepare(case)
        except ipubuild.BuildError as error:
            outcomes[name] = refusal(error)
    chosen = random.Random(0).sample(sorted(inputs), int(count or len(inputs)))
    for start in range(0, len(chosen), 100):
        with tempfile.TemporaryDirectory() as folder:
            packages = built({name: cases[name] for name in chosen[start : start + 100]}, Path(folder))
            outcomes |= {name: outcome(cases[name], inputs[name], packages[name]) for name in packages}
    for cause, total in Counter(outcomes.values()).most_common():
        print(f"| {cause} | {total:,} |")
    for name in sorted(name for name in outcomes if outcomes[name] in (ROUNDED, WRONG)):
        print(f"{name}: {outcomes[name]}")
    if WRONG in outcomes.values() or PASSED not in outcomes.values():
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
