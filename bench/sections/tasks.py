"""The manual's other tasks and commands, on a small target and a large one, in turn with the release."""

import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections import defaultdict
from functools import partial
from statistics import median

from bench.measure import heading, isolated, row, timed, timed_output
from bench.release import CHECKOUT, ROOT, release
from bench.sections.history import GIT
from ipubuild.ipu.chip.chip import TILES

CACHE = ("cache:stats", "cache:verify", "cache:push", "cache:verify-remote")


def with_fewer_tiles(text, fewer):
    tiles = tomllib.loads(text).get("tiles", TILES)
    return f"tiles = {tiles - fewer}\n" + re.sub(r"(?m)^tiles *=.*", "", text)


def watched(command, project, edit):
    """Seconds from an edit to the end of the build that it starts."""
    settings = {"env": isolated({"PYTHONUNBUFFERED": "1"}), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=project, stderr=subprocess.STDOUT, **settings) as watch:

        def until_built():
            if "is done" not in next((line for line in watch.stdout if "Watching for changes" in line), ""):
                sys.exit(f"{' '.join(command)} failed.")
            return time.monotonic()

        try:
            until_built()
            time.sleep(0.5)  # It is then waiting for events, as it would be for a user's edit.
            started = time.monotonic()
            edit()
            return until_built() - started
        finally:
            watch.terminate()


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
    package, entry = f"build/{name}/{name}.ipupkg", f"entry={name}/package"
    text = (rule_file := project / "rules" / rule.name).read_text()

    def doit(task, *words, environment=()):
        target = "" if task.startswith("cache:") else f":{name}"
        return task, timed([*version.doit, task + target, *words], project, environment)

    def cli(command, *words):
        return f"ipubuild {command}", timed([*version.cli, command, *words], project)

    def empty():
        for folder in "build", "cache":
            shutil.rmtree(project / folder, ignore_errors=True)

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
    yield doit("debug", "stage=plan", "profile=build/plan.prof")
    yield doit("compare", "base=HEAD")
    yield cli("inspect", package)
    yield cli("diff", package, package)
    yield cli("init", root / "new")
    yield cli("keygen", root / "signing.key")
    yield from (doit(task, environment=remote) for task in CACHE)
    yield doit("cache:show", entry, environment=remote)
    yield "explain against=team", doit("explain", "against=team", environment=remote)[1]
    doit("validate")  # The release's lock does not.
    yield doit("diagnose")
    edit = partial(rule_file.write_text, with_fewer_tiles(text, 2))
    yield "watch, from a change of tiles", watched([*version.doit, f"watch:{name}"], project, edit)
    rule_file.write_text(text)
    empty()
    yield doit("cache:pull", environment=remote)
    empty()
    yield "build, in a fresh clone", doit("build", environment=remote)[1]
    yield doit("cache:gc")
    if version is CHECKOUT:  # The release has none of these.
        commit()
        rule_file.write_text(with_fewer_tiles(text, 1))
        commit()
        yield from map(doit, ["fit", "history"])
        yield doit("bisect", f"good={first}")
        rule_file.write_text(text)
    yield "list", timed([*version.doit, "list"], project)
    for command in "info", "clean", "forget":
        yield command, timed([*version.doit, command, f"build:{name}"], project)
    yield doit("cache:evict", f"entry={name}/schedule")
    yield doit("cache:revoke", entry, environment=remote)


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
