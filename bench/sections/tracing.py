"""Traced commands beside Ninja with ccache and plain doit, on examples/brotli less its tests."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.measure import DOIT, heading, row, timed
from ipubuild.core.host import cores

EXAMPLE = Path(__file__).parents[2] / "examples/brotli"
RULE = "rules/brotli.toml"
HEADER = "src/c/enc/cluster.h"
COLUMNS = ("cold build", "no-op", "a header edited", "fresh clone, warm cache")


class Step(NamedTuple):
    run: list[str]
    inputs: list[str]  # Less headers, which each peer learns from the compiler.
    outputs: list[str]

    @property
    def compiles(self):
        return "-c" in self.run and self.run[0] == "cc"

    def command(self, *launcher):
        if self.compiles:
            return shlex.join([*launcher, *self.run, "-MD", "-MF", f"{self.outputs[0]}.d"])
        return f"mkdir -p lib && rm -f {shlex.join(self.outputs)} && {shlex.join(self.run)}"


def steps(root):
    """The rule's commands, with `foreach` and the variables filled in."""
    rule, made = tomllib.loads((root / RULE).read_text()), defaultdict(list)

    def matches(patterns):
        return sorted(str(path.relative_to(root)) for pattern in patterns for path in root.glob(pattern))

    for name, table in rule["stage"].items():
        needed = [output for need in table.get("needs", ()) for output in made[f"{{{need}}}"]]
        words = [each for word in table["run"] for each in made.get(word, [word])]
        for file in matches(table["foreach"]) if "foreach" in table else [""]:
            values = rule["variables"] | {"file": file, "stem": file.rpartition(".")[0]}
            outputs = [output.format_map(values) for output in table["outputs"]]
            made[f"{{{name}}}"] += outputs
            inputs = [file] if file else matches(table.get("inputs", ()))
            files = [each for path in inputs for each in matches([f"{path}/**/*.*"]) or [path]]
            yield Step([word.format_map(values) for word in words], files + needed, outputs)


class Tool:
    """A checkout. `cache` is a folder outside it, which a fresh clone finds warm."""

    programs, output = (), "."

    def __init__(self, source, root, cache):
        self.root, self.cache = shutil.copytree(source, root), cache
        cache.mkdir(exist_ok=True)
        self.set_up()

    def set_up(self):
        pass

    def made(self):
        paths = (self.root / self.output / "lib").iterdir()
        return {path.name: path.readlink() if path.is_symlink() else path.read_bytes() for path in paths}


class Ours(Tool):
    name, programs, output = "ipubuild", (), "build/brotli"

    def build(self):
        return timed([*DOIT, "-n", str(cores()), "build:brotli"], self.root, {"IPUBUILD_REMOTE": self.cache})


class Ninja(Tool):
    name, programs = "Ninja with ccache", ("ninja", "ccache")

    def set_up(self):
        lines = ["rule run", "  command = $line"]
        for step in steps(self.root):
            line = step.command("ccache").replace("$", "$$")
            lines += [f"build {' '.join(step.outputs)}: run {' '.join(step.inputs)}", f"  line = {line}"]
            if step.compiles:
                lines += [f"  depfile = {step.outputs[0]}.d", "  deps = gcc"]
        (self.root / "build.ninja").write_text("\n".join([*lines, ""]))

    def build(self):
        return timed(["ninja", "-j", str(cores())], self.root, {"CCACHE_DIR": self.cache})


class Doit(Tool):
    """It has no depfiles, so it is told each file's headers beforehand, untimed. It has no shared cache."""

    name = "plain doit"

    def set_up(self):
        tasks = []
        for step in steps(self.root):
            needs = step.inputs
            if step.compiles:
                listing = [*step.run[: step.run.index("-o")], "-MM"]
                said = subprocess.check_output(listing, cwd=self.root, text=True)
                needs = said.replace("\\\n", "").split()[1:]
            task = {"name": step.outputs[0], "actions": [step.command()], "targets": step.outputs}
            tasks.append(task | {"file_dep": needs})
        (self.root / "dodo.py").write_text(f"def task_step():\n    yield from {json.dumps(tasks)}\n")

    def build(self):
        return timed([*DOIT, "-n", str(cores()), "-P", "thread"], self.root)


def fetched(folder):
    """The example with its source, and no verdicts."""
    ignored = shutil.ignore_patterns("src", "build", "cache", ".doit.db*")
    shutil.copytree(EXAMPLE, folder, ignore=ignored)
    timed([sys.executable, "fetch.py"], folder)
    tables = re.split(r"(?m)^(?=\[)", (folder / RULE).read_text())
    (folder / RULE).write_text("".join(table for table in tables if '"verdict"' not in table))
    return folder


def turn(kinds, source, folder, times):
    """Adds to each column once, or thrice for a no-op. The tools take turns within a column."""

    def measure(column, tools):
        for tool in tools:
            times[tool.name][column].append(tool.build())
        made = [tool.made() for tool in tools]
        if "libbrotli.a" not in made[0] or any(each != made[0] for each in made):
            sys.exit(f"The tools made different files, in the column {column!r}.")
        return made[0]

    def checkouts(name):
        return [
            kind(source, folder / kind.__name__ / name, folder / f"{kind.__name__}.cache") for kind in kinds
        ]

    tools = checkouts("first")
    cold = measure(COLUMNS[0], tools)
    for tool in tools:
        tool.build()
    for _ in range(3):
        measure(COLUMNS[1], tools)
    for tool in tools:
        with (tool.root / HEADER).open("a") as header:
            header.write('__asm__(".ident \\"edited\\"");\n')  # It reaches the objects and the libraries.
    if measure(COLUMNS[2], tools) == cold:
        sys.exit(f"The edit of {HEADER} changed nothing.")
    if measure(COLUMNS[3], checkouts("clone")) != cold:
        sys.exit("A fresh clone made different files.")
    shutil.rmtree(folder)


def run(folder, options):
    everyone = (Ours, Ninja, Doit)
    kinds = [kind for kind in everyone if all(map(shutil.which, kind.programs))]
    source, times = fetched(folder / "source"), defaultdict(lambda: defaultdict(list))
    for _ in range(options.runs):
        turn(kinds, source, folder / "turn", times)
        kinds.append(kinds.pop(0))
    figures = {kind: [median(times[kind.name][column]) for column in COLUMNS] for kind in kinds}
    heading(f"Seconds, {cores()} jobs", *COLUMNS)
    for kind in everyone:
        cells = [f"{each:.3f}" for each in figures.get(kind, ())]
        row(kind.name, *cells or ("not installed", "", "", ""))
    print("\nAll made the same bytes. Plain doit shares no cache, so its fresh clone is a cold build.")
    for peer, column in (Ninja, 0), (Ninja, 2), (Doit, 1):
        if Ours in figures and peer in figures:
            ratio = figures[Ours][column] / figures[peer][column]
            print(f"{COLUMNS[column].capitalize()}: {ratio:.2f} times {peer.name}.")
