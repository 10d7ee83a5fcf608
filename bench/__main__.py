"""Prints the benchmark's figures, as medians. Run it on a quiet machine.

    ./doitw bench                      every section
    ./doitw bench --runs 3 engine      only those named

Each module in bench/sections/ is a section. Peers are looked for on PATH.
"""

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from ipubuild.core.host import cores

ROOT = Path(__file__).resolve().parents[1]


def machine():
    described = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    names = [line.partition(": ")[2] for line in described if line.startswith("model name")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{cores()} cores of {names[0] if names else platform.machine()}, {memory:.0f} GiB, {system}"


def main():
    known = sorted(path.stem for path in ROOT.glob("bench/sections/[!_]*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=", ".join(known))
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is of")
    parser.add_argument("--rule", type=Path, default=ROOT / "rules/siglip.toml", help="a SigLIP target")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the code that incremental builds")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(known):
        parser.error(f"there is no section {min(unknown)!r}. Choose from {', '.join(known)}.")
    if options.runs < 1:
        parser.error("--runs must be at least 1.")
    options.rule = options.rule.resolve()
    print(f"Medians of {options.runs} runs, on {machine()}.")
    for name in options.sections or known:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="ipubuild-bench-") as folder:
            importlib.import_module(f"bench.sections.{name}").run(Path(folder), options)


if __name__ == "__main__":
    main()
