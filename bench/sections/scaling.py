"""A no-op with 100, 1,000 and 10,000 stages that each copy a file, beside plain doit on the same steps."""

import json
import shutil
from pathlib import Path
from statistics import median

from bench.measure import DOIT, heading, row, timed

PLAIN = """def task_copy():
    for n in range({count}):
        files = [f"src/{{n}}", f"o{{n}}"]
        yield dict(name=str(n), actions=[["cp", *files]], file_dep=files[:1], targets=files[1:])
"""
STAGE = '[stage.s{n}]\nrun = ["cp", "src/{n}", "o{n}"]\ninputs = ["src/{n}"]\noutputs = ["o{n}"]\n'


def measure(root, count, runs):
    for folder in "src", "rules":
        (root / folder).mkdir(parents=True)
    for number in range(count):
        (root / f"src/{number}").write_text(str(number))
    (root / "rules/t.toml").write_text("".join(STAGE.format(n=number) for number in range(count)))
    (root / "plain.py").write_text(PLAIN.format(count=count))
    shutil.copy(Path(__file__).parents[2] / "examples/cc/dodo.py", root)
    commands = [*DOIT, "build:t"], [*DOIT, "-f", "plain.py"]
    cold, *no_ops = ([timed(command, root) for command in commands] for _ in range(1 + runs))
    stages = json.loads((root / "build/last-run.json").read_text())["stages"]
    assert [stage["outcome"] for stage in stages] == count * ["local"]
    ours, plain = map(median, zip(*no_ops, strict=True))
    return ours, plain, ours / plain, *cold


def run(folder, options):
    heading("Stages", "No-op, s", "Plain doit's no-op, s", "Ratio", "One cold build, s", "Plain doit's, s")
    for count in 100, 1000, 10_000:
        row(f"{count:,}", *measure(folder / str(count), count, options.runs))
