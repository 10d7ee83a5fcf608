"""`history` and `bisect` on examples/cargo with 200 commits, beside `git log` and `git bisect run`."""

import re
import shutil
import sys
from pathlib import Path
from statistics import median

from bench.measure import DOIT, heading, row, timed, timed_output

EXAMPLE = Path(__file__).parents[2] / "examples/cargo"
COMMITS, PLANTED, COMPILER_EVERY = 200, 137, 10
GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "commit.gpgsign=false"]
BY_HAND = """cargo build -q --offline --release || exit 125
mkdir -p target/kernels
for model in models/*.model; do
    target/release/compiler $model target/p target/kernels >&2 && target/release/runner target/p $model
done | awk -F= '{ total += $2 } END { exit total > 1.01 * %d }'
"""


def replace(file, pattern, text):
    file.write_text(re.sub(pattern, text, file.read_text()))


def write_history(root, team):
    """Every commit changes a model's weights, and so the lock. Every tenth also edits the compiler."""
    shutil.copytree(EXAMPLE, root, ignore=shutil.ignore_patterns("build", "cache", "target", ".doit.db*"))
    timed(["git", "init"], root)
    commits = []
    for number in range(COMMITS + 1):
        replace(root / "models/linear.model", r"seed \d+", f"seed {number + 1}")
        if number % COMPILER_EVERY == 0:
            replace(root / "crates/compiler/src/main.rs", r"usage\d*:", f"usage{number}:")
        if number == PLANTED:
            replace(root / "crates/kernels/src/generate.rs", r"UNROLLED: usize = 4", "UNROLLED: usize = 1")
        timed([*DOIT, "lock:models", "accept=cycles"], root, team)
        timed(["git", "add", "."], root)
        timed([*GIT, "commit", "-m", f"Change {number}"], root)
        commits.append(timed_output(["git", "rev-parse", "HEAD"], root)[1].strip())
    return commits


def run(folder, options):
    if not shutil.which("cargo"):
        print("It needs cargo.")
        return
    (folder / "remote").mkdir()
    origin, team = folder / "origin", {"IPUBUILD_REMOTE": str(folder / "remote")}
    commits = write_history(origin, team)
    first = timed_output(["git", "show", f"{commits[0]}:rules/models.lock"], origin)[1]
    script = BY_HAND % sum(map(int, re.findall(r"cycles = (\S+)", first)))

    def search(command, environment=()):
        shutil.rmtree(clone := folder / "clone", ignore_errors=True)
        timed(["git", "clone", origin, clone], folder)
        seconds, said = timed_output(command, clone, environment)
        if not re.search(rf"(?m)^{commits[PLANTED]}( is the first bad commit)?$", said):
            sys.exit(f"It missed the planted commit:\n{said}")
        counts = re.search(r"Builds: (\d+)\. Stages run: (\d+)", said)
        return seconds, *(counts.groups() if counts else (said.count("running "), ""))

    heading(f"{COMMITS} commits", "seconds", "builds", "stages run")
    readers = {
        "history:models": [*DOIT, "history:models"],
        "git log -p": ["git", "log", "-p", "rules/models.lock"],
    }
    for name, command in readers.items():
        row(name, median(timed(command, origin) for _ in range(options.runs)), "", "")
    ours = [*DOIT, "bisect:models", f"good={commits[0]}", "figure=cycles"]
    by_hand = ["sh", "-c", f'git bisect start HEAD {commits[0]} && git bisect run sh -c "$0"', script]
    searches = {
        "bisect, with no cache": (ours,),
        "bisect, with the team's": (ours, team),
        "git bisect run": (by_hand,),
    }
    for name, arguments in searches.items():
        found = [search(*arguments) for _ in range(options.runs)]
        row(name, median(each[0] for each in found), *found[0][1:])
