"""`sites` and `search` from an empty store and no recipe, in turn with the last release."""

import re
import shutil
import tempfile
import tomllib
from functools import partial
from pathlib import Path

from bench.measure import heading, row, timed_output
from bench.release import CHECKOUT, ROOT, in_turn, release

TASKS = {"sites": [], "search": ["steps=16"]}


def project(folder, version, rule):
    """Of the repository's own rules, each version takes its own, with the scales that it calibrated."""
    root = Path(tempfile.mkdtemp(dir=folder))
    rules = version.root / "rules" if rule.parent == ROOT / "rules" else rule.parent
    shutil.copytree(rules, root / "rules", ignore=shutil.ignore_patterns("*.recipe.json"))
    shutil.copy(version.root / "dodo.py", root)
    model = tomllib.loads(rule.read_text()).get("model")
    if model and not (root / model).exists() and (checkpoint := rule.parents[1] / model).is_dir():
        (root / model).parent.mkdir(parents=True, exist_ok=True)
        (root / model).symlink_to(checkpoint)
    return root


def seconds(folder, version, rule, task, cycles):
    root = project(folder, version, rule)
    taken, printed = timed_output([*version.doit, f"{task}:{rule.stem}", *TASKS[task]], root)
    cycles[version] = "".join(re.findall(r"([\d,]+) modelled cycles after", printed))
    shutil.rmtree(root)
    return taken


def run(folder, options):
    """The release takes minutes on a large model, so that has one run."""
    versions = release(), CHECKOUT
    names = [version.name for version in versions]
    heading("Task", *(f"{name}, s" for name in names), "Ratio", *(f"{name}'s best cycles" for name in names))
    for rule, runs in ({options.rule: 1} | {ROOT / "rules/vit.toml": min(3, options.runs)}).items():
        for task in TASKS:
            cycles = {}
            timings = [partial(seconds, folder, version, rule, task, cycles) for version in versions]
            before, after = in_turn(runs, *timings)
            row(f"`{task}:{rule.stem}`", before, after, after / before, *map(cycles.get, versions))
