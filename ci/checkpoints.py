"""Builds two hub checkpoints in both precisions, and validates each on the six photos."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ipubuild.workflows.init import init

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
    sys.exit(subprocess.run([sys.executable, "-m", "doit", *tasks], cwd=folder).returncode)
