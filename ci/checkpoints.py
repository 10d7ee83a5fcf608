"""Builds two hub checkpoints in both precisions, and validates each on the six photos.

Then it runs examples/search, whose two towers must give the logits that transformers does.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ipubuild.init import init

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/search"
PHOTOS = Path(find_spec("skimage").origin).parent / "data"
QUERY = "A close-up photo of a Tabby cat/kitten!"
LOGITS = {"chelsea.png": -0.7266, "coffee.png": -18.1496}  # From transformers 5.27.1, in FP32.
TOLERANCE = 0.05  # A logit is 117 times a cosine.
COMMITS = {
    "siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}

with tempfile.TemporaryDirectory() as folder:
    list(init(Path(folder)))
    tasks = [f"calibrate:{model}-fp8" for model in COMMITS]
    for model, commit in COMMITS.items():
        for precision in ("fp16", "fp8"):
            rule = f'model = "google/{model}"\nrevision = "{commit}"\nprecision = "{precision}"\n'
            Path(folder, f"rules/{model}-{precision}.toml").write_text(rule)
            tasks.append(f"validate:{model}-{precision}")
    shutil.copytree(EXAMPLE / "rules", Path(folder, "rules"), dirs_exist_ok=True)
    shutil.copy(EXAMPLE / "search.py", folder)
    subprocess.run(
        [sys.executable, "-m", "doit", *tasks, "build:vision", "build:text"], cwd=folder, check=True
    )

    Path(folder, "photos").mkdir()
    for name in LOGITS:
        shutil.copy(PHOTOS / name, Path(folder, "photos"))
    printed = subprocess.check_output([sys.executable, "search.py", "photos", QUERY], cwd=folder, text=True)
    print(printed, end="")
    found = {name: float(logit) for logit, _, name in map(str.split, printed.splitlines())}
    if list(found) != list(LOGITS) or not all(
        abs(found[name] - LOGITS[name]) <= TOLERANCE for name in LOGITS
    ):
        sys.exit(f"transformers gives {LOGITS}.")
