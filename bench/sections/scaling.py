"""Many stages that each copy a file, in turn with plain doit on the same steps. And one with many files."""

import json
import shutil
from functools import partial
from itertools import count

from bench.measure import DOIT, heading, peak_memory, row, timed
from bench.release import ROOT, in_turn

PLAIN = """def task_copy():
    for n in range({count}):
        files = [f"src/{{n}}", f"o{{n}}"]
        yield dict(name=str(n), actions=[["cp", *files]], file_dep=files[:1], targets=files[1:])
"""
STAGE = '[stage.s{n}]\nrun = ["cp", "src/{n}", "o{n}"]\ninputs = ["src/{n}"]\noutputs = ["o{n}"]\n'
FILES = 50_000
MANY = f"""[stage.many]
run = ["sh", "-c", "mkdir out && cd out && head -c {3000 * FILES} /dev/urandom | split -b 3000 -a 4"]
outputs = ["out"]
"""


def project(root, rule):
    for folder in "src", "rules":
        (root / folder).mkdir(parents=True)
    (root / "rules/t.toml").write_text(rule)
    shutil.copy(ROOT / "examples/cc/dodo.py", root)


def ran(root):
    return sum(
        row["outcome"] == "ran" for row in json.loads((root / "build/last-run.json").read_text())["stages"]
    )


def measure(root, stages, runs):
    project(root, "".join(STAGE.format(n=number) for number in range(stages)))
    for number in range(stages):
        (root / f"src/{number}").write_text(str(number))
    (root / "plain.py").write_text(PLAIN.format(count=stages))
    edits = count()

    def build(is_ours, wanted):
        if wanted == stages:
            made = ["build", "cache"] if is_ours else [".doit.db", ".doit.db.db", *root.glob("o*")]
            timed(["rm", "-rf", *made], root)
        elif wanted:
            (root / "src/1").write_text(f"edit {next(edits)}")
        seconds = timed([*DOIT, "build:t"] if is_ours else [*DOIT, "-f", "plain.py"], root)
        assert not is_ours or ran(root) == wanted
        return seconds

    for work, wanted, times in (
        ("cold", stages, 1 if stages > 1000 else runs),
        ("no-op", 0, 3 * runs),
        ("one edit", 1, runs),
    ):
        ours, plain = in_turn(times, partial(build, True, wanted), partial(build, False, wanted))
        row(f"{stages:,}", work, ours, plain, ours / plain)


def run(folder, options):
    heading("Stages", "Work", "Seconds", "Plain doit", "Ratio")
    for stages in 100, 1000, 10_000:
        measure(folder / str(stages), stages, options.runs)
    project(root := folder / "many", MANY)
    build = partial(timed, [*DOIT, "build:t"], root)
    heading(f"An output of {FILES:,} files of 3 kB", "Seconds", "MB")
    for work in "cold", "no-op", "no-op after the rule is touched":
        if "touched" in work:
            (root / "rules/t.toml").touch()
        seconds = []
        memory = peak_memory(lambda seconds=seconds: seconds.append(build()))[0]
        row(work, *seconds, round(memory / 1e6))
