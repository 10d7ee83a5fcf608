"""The manual's other tasks and commands, on a small target and a large one, in turn with the release."""

import re
import shutil
import tomllib
from collections import defaultdict
from statistics import median

from bench.measure import heading, row, timed, timed_output
from bench.release import CHECKOUT, ROOT, release
from bench.sections.history import GIT
from ipubuild.ipu.chip.chip import TILES

CACHE = ("cache:stats", "cache:verify", "cache:push", "cache:verify-remote")


def timings(root, version, rule):
    """Yields each task's name and seconds. Of the project's three commits, the last takes away a tile."""
    name, remote = rule.stem, {"IPUBUILD_REMOTE": str(root / "remote")}
    own = version.root / "rules" if rule.parent == ROOT / "rules" else rule.parent
    shutil.rmtree(root, ignore_errors=True)
    (project := root / "project").joinpath("rules").mkdir(parents=True)
    for file in own.glob(f"{name}.*"):
        shutil.copy(file, project / "rules")
    shutil.copy(ROOT / "examples/cc/dodo.py", project)
    (project / ".gitignore").write_text("build\ncache\n.doit*\n__pycache__\n")
    package = f"build/{name}/{name}.ipupkg"

    def doit(task, *words, environment=()):
        target = "" if task.startswith("cache:") else f":{name}"
        return task, timed([*version.doit, task + target, *words], project, environment)

    def commit():
        timed(["git", "add", "."], project)
        timed([*GIT, "commit", "--allow-empty", "-m", "A change"], project)
        return timed_output(["git", "rev-parse", "HEAD"], project)[1].strip()

    timed(["git", "init"], project)
    doit("build")
    yield doit("lock")
    first = commit()
    yield from map(doit, ["check", "explain", "log", "report", "repro"])
    yield doit("dump", "stage=plan")
    yield doit("compare", "base=HEAD")
    yield "ipubuild inspect", timed([*version.cli, "inspect", package], project)
    yield "ipubuild diff", timed([*version.cli, "diff", package, package], project)
    yield from (doit(task, environment=remote) for task in CACHE)
    for folder in "build", "cache":
        shutil.rmtree(project / folder)
    yield "build, in a fresh clone", doit("build", environment=remote)[1]
    yield doit("cache:gc")
    if version is CHECKOUT:  # The release has none of these.
        commit()
        tiles = tomllib.loads(text := rule.read_text()).get("tiles", TILES)
        (project / "rules" / rule.name).write_text(
            f"tiles = {tiles - 1}\n" + re.sub(r"(?m)^tiles *=.*", "", text)
        )
        commit()
        yield from map(doit, ["fit", "history"])
        yield doit("bisect", f"good={first}")


def run(folder, options):
    rules, versions = (ROOT / "rules/mlp.toml", options.rule), (CHECKOUT, release())
    seconds = defaultdict(list)
    for turn in range(options.runs):
        for rule in rules:
            for version in versions[:: -1 if turn % 2 else 1]:
                for task, taken in timings(folder / "top", version, rule):
                    seconds[task, rule, version].append(taken)
    heading("Task", *(each for rule in rules for each in (f"{rule.stem}, s", f"Of {release().name}'s")))
    for task in dict.fromkeys(task for task, _, _ in list(seconds)):
        pairs = [[seconds[task, rule, version] for version in versions] for rule in rules]
        cells = [(median(ours), median(ours) / median(theirs) if theirs else "") for ours, theirs in pairs]
        row(task, *cells[0], *cells[1])
