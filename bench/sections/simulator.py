"""One image on the simulator, beside torch's FP32 forward pass on the same cores."""

import os
import shutil
import subprocess
import sys
from statistics import median

import numpy as np
from PIL import Image

from bench.measure import heading, row, timed, yardstick
from bench.project import Project
from ipubuild.core.host import cores

RUN = [sys.executable, "-c", "from ipubuild.cli import main; raise SystemExit(main())", "run"]
FORWARD = """import statistics, sys, time, torch, transformers
model = transformers.SiglipVisionModel.from_pretrained("checkpoint").float().eval()
pixels = torch.rand(1, 3, model.config.image_size, model.config.image_size)
seconds = []
with torch.inference_mode():
    for _ in range(1 + int(sys.argv[1])):
        started = time.monotonic()
        model(pixel_values=pixels)
        seconds.append(time.monotonic() - started)
print(statistics.median(seconds[1:]), torch.__version__, torch.get_num_threads())
"""


def python_with_torch():
    probe = "from importlib.util import find_spec as f; exit(not (f('torch') and f('transformers')))"
    pythons = filter(None, [sys.executable, shutil.which("python3")])
    return next((python for python in pythons if subprocess.call([python, "-c", probe]) == 0), None)


def run(folder, options):
    project = Project(folder / "project", options.rule)
    project.build()
    pixels = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.png")
    command = [*RUN, project.root / "build/t/t.ipupkg", "image.png", "-o", "out.npy"]
    ours = median(timed(command, folder) for _ in range(options.runs))
    heading(f"One image through {options.rule.stem}", "Seconds", "Yardsticks")
    row(f"`ipubuild run` on {cores()} cores, from start to exit", ours, ours / yardstick())
    if not (python := python_with_torch()):
        row("torch with transformers", "not installed", "")
        return
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    offline |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [python, "-c", FORWARD, str(options.runs)]
    seconds, version, threads = subprocess.check_output(command, cwd=project.root, env=offline).split()
    name = f"torch {version.decode()} in FP32 on {int(threads)} threads, the forward pass alone"
    row(name, float(seconds), float(seconds) / yardstick())
    print(f"\nThe simulator takes {ours / float(seconds):.1f} times as long.")
