"""A cold build of a SigLIP target, and the rebuild after each change, in turn with the last release."""

import json
import os
import sys
from collections import defaultdict
from functools import partial
from statistics import median

from bench.measure import DOIT, heading, peak_memory, row, timed
from bench.project import LAYER, REFACTOR, Project, empty, warm
from bench.release import in_turn, release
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


def changes(project, recipes):
    """Makes each change to the first state, and yields its name, a stage that must run, and variables.

    A build with no name only sets the scene.
    """
    empty(project.root)
    yield "cold build, empty store", "package", []
    yield None, None, []
    yield "no-op", None, []
    project.append(next(project.root.glob("ipubuild/**/backend/place.py")), REFACTOR)
    yield "a placement refactor with the same result", "place", []
    project.revert()
    for words, recipe in recipes.items():
        (project.root / "other.json").write_text(recipe)
        yield f"one operator's plan changed: {words}", "schedule", ["recipe=other.json"]
        if packed := sorted(name for name in project.ran() if name.startswith("weights/")):
            sys.exit(f"Changing {words} must pack no weights, but ran {', '.join(packed)}.")
        yield None, None, []
    project.flip(LAYER)
    yield "one layer's weights changed", "source", []
    project.flip(LAYER)


def timings(project, recipes):
    """Yields each change, its seconds, and how many stages ran."""
    warm(project.root / "checkpoint")
    for change, wanted, variables in changes(project, recipes):
        os.sync()  # So that no build pays for earlier writes.
        ran, seconds = project.build(variables=variables)
        if wanted not in (ran or {None}):
            sys.exit(f"{change}: expected {wanted or 'nothing'} to run, not {sorted(ran)}.")
        if change:
            yield change, seconds, len(ran)


def no_op_beside_plain_doit(project, root, runs):
    """Plain doit has a single task, which is up to date."""
    root.mkdir()
    task = {"actions": ["cp dodo.py copy"], "file_dep": ["dodo.py"], "targets": ["copy"]}
    (root / "dodo.py").write_text(f"def task_copy():\n    return {task}\n")
    builds = partial(timed, [*DOIT, "build:t"], project.root), partial(timed, DOIT, root)
    in_turn(2, *builds)
    ours, plain = in_turn(5 * runs, *builds)
    print(f"\nThe no-op takes {ours:.3f} s, which is {ours / plain:.2f} times plain doit's {plain:.3f} s.")


def run(folder, options):
    ours = Project(folder / "checkout", options.rule)
    projects = Project(folder / "release", options.rule, release(), beside=ours), ours
    peaks = [peak_memory(project.build) for project in projects]
    package = ours.root / "build/t/t.ipupkg"
    size, weights = package.stat().st_size, sum(map(len, read(package).weights.values()))
    recipes = {words: another_plan(ours.root, operator) for operator, words in OPERATORS.items()}
    seconds, stages = defaultdict(list), {}
    for turn in range(options.runs):
        for project in projects[:: -1 if turn % 2 else 1]:
            for change, taken, count in timings(project, recipes):
                seconds[change, project].append(taken)
                stages |= {change: count} if project is ours else {}
    names = [f"{project.version.name}, s" for project in projects]
    heading(f"Work on {options.rule.stem}", *names, "Ratio", "Stages run")
    for change, count in stages.items():
        before, after = (median(seconds[change, project]) for project in projects)
        row(change, before, after, after / before, count)
    no_op_beside_plain_doit(ours, folder / "plain", options.runs)
    heading(
        "Peak memory of a cold build, over all processes", "Pss, GB", "Rss, which counts shared pages again"
    )
    for project, (pss, rss) in zip(projects, peaks, strict=True):
        row(project.version.name, pss / 1e9, rss / 1e9)
    print(
        f"\nThe package is {size / 1e6:.1f} MB, which is {(size - weights) / 1e6:.1f} MB beyond its weights."
    )
