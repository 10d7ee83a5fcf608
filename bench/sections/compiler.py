"""A cold build of a SigLIP target, and the rebuild after each kind of change."""

import json
import os
import shutil
import sys
from collections import defaultdict
from statistics import median

from bench.measure import DOIT, heading, peak_memory, row, timed, yardstick
from bench.project import LAYER, PLACE, REFACTOR, Project
from ipubuild.core.rules.project import load_project
from ipubuild.core.tasks.context import opened
from ipubuild.ipu.compiler.graph.ir import Graph
from ipubuild.ipu.compiler.plan import planner
from ipubuild.ipu.compiler.plan.recipe import Machine, parse
from ipubuild.ipu.package.read import read
from ipubuild.ipu.registration import Ipu

OPERATORS = {"encoder.attention/qk": "attention's grid", "encoder.out": "the grid of a product with weights"}


def another_plan(root, operator):
    """The target's recipe, with the next best grid for one operator."""
    path = ("plans", operator, "grid")
    with opened(
        load_project(root, {}, compilers=[Ipu()]), store=root / "cache/store", remote=False
    ) as context:
        args = context.project.target("t").stage("plan").args
        graph, machine = context.engine.load(args["graph"], Graph), Machine(**args["machine"])
        recipe = parse(args["recipe"].make())
        decision = planner.plan(graph, machine, args["scales"].make(), recipe).decisions[path]
    return json.dumps(recipe.edited({path: decision.others[0]}).as_json())


def empty(root):
    for name in "cache/store", "build":
        shutil.rmtree(root / name, ignore_errors=True)


def changes(project):
    """Makes each change to the first state, and yields its name, a stage that must run, and variables.

    A build with no name only sets the scene.
    """
    empty(project.root)
    yield "cold build, empty store", "package", []
    yield None, None, []
    yield "no-op", None, []
    project.append(PLACE, REFACTOR)
    yield "a placement refactor with the same result", "place", []
    project.revert()
    for operator, words in OPERATORS.items():
        (project.root / "other.json").write_text(another_plan(project.root, operator))
        yield f"one operator's plan changed: {words}", "schedule", ["recipe=other.json"]
        if packed := sorted(name for name in project.ran() if name.startswith("weights/")):
            sys.exit(f"Changing {words} must pack no weights, but ran {', '.join(packed)}.")
        yield None, None, []
    project.flip(LAYER)
    yield "one layer's weights changed", "source", []
    project.flip(LAYER)


def run(folder, options):
    project = Project(folder / "project", options.rule)
    pss, rss = peak_memory(project.build)
    package = project.root / "build/t/t.ipupkg"
    size, weights = package.stat().st_size, sum(map(len, read(package).weights.values()))
    seconds, stages = defaultdict(list), {}
    for _ in range(options.runs):
        for change, wanted, variables in changes(project):
            os.sync()  # So that no build pays for earlier writes.
            seconds[change].append(timed([*DOIT, "build:t", *variables], project.root))
            stages[change] = project.ran()
            if wanted not in (stages[change] or {None}):
                sys.exit(f"{change}: expected {wanted or 'nothing'} to run, not {sorted(stages[change])}.")
    del seconds[None]
    cold = median(next(iter(seconds.values())))
    heading(f"Work on {options.rule.stem}", "Seconds", "Yardsticks", "Of cold", "Stages run")
    for change, times in seconds.items():
        taken = median(times)
        row(change, taken, taken / yardstick(), f"{taken / cold:.0%}", len(stages[change]))
    print(f"\nPeak memory of one cold build, over all processes: {pss / 1e9:.2f} GB (Pss).")
    print(f"Counting shared pages once for each process, it is {rss / 1e9:.2f} GB (Rss).")
    print(f"The package is {size / 1e6:.1f} MB, which is {(size - weights) / 1e6:.1f} MB beyond its weights.")
