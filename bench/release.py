"""The last release, which the benchmark times in turn with the checkout. Only such ratios carry over."""

import subprocess
import sys
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMMIT = "e314566"


class Version(NamedTuple):
    name: str
    root: Path  # It has the version's own ipubuild/, rules/ and examples/.
    python: str

    @property
    def doit(self):
        return [self.python, "-m", "doit"]

    @property
    def cli(self):
        return [self.python, "-c", "from ipubuild.cli import main; raise SystemExit(main())"]


CHECKOUT = Version("Checkout", ROOT, sys.executable)


@cache
def release():
    """Unpacks the commit in build/, where it installs the packages that it pins. Later runs reuse it."""
    root = ROOT / f"build/release-{COMMIT}"
    if not (root / ".venv/installed").exists():
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"The benchmark needs commit {COMMIT}. In a shallow clone, run: git fetch --unshallow")
        root.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
        subprocess.run([sys.executable, root / "doitw", "list"], stdout=subprocess.DEVNULL, check=True)
    return Version(COMMIT, root.resolve(), str(root.resolve() / ".venv/bin/python"))


def in_turn(runs, *timings):
    """Calls each timing once a round, and returns their medians. Every other round goes backwards."""
    seconds = [[] for _ in timings]
    for turn in range(runs):
        for timing, taken in list(zip(timings, seconds, strict=True))[:: -1 if turn % 2 else 1]:
            taken.append(timing())
    return [median(taken) for taken in seconds]
