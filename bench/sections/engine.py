"""The engine beside its peers: 100 steps that each copy a file, and one that joins them to a 428 MB file."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from blake3 import blake3

from bench.measure import DOIT, heading, row, timed

COPIES = {f"o{number}": f"src/{number}" for number in range(100)}
JOINED = [*COPIES, "big"]
JOIN = f"cat {' '.join(JOINED)} > joined"
BIG = 428_000_000
CACHING = ("Bazel", "Snakemake", "DVC")


class Tool:
    """A subclass writes the same build in its own terms, and turns off telemetry and downloads."""

    output = "joined"
    options = ()

    def __init__(self, root):
        self.root = root
        self.environment = {}

    @classmethod
    def is_installed(cls):
        return bool(shutil.which(cls.program[0]))

    def call(self, *arguments):
        return timed([*self.program, *arguments], self.root, self.environment)

    def version(self):
        environment = os.environ | self.environment
        said = subprocess.check_output(
            [*self.program, "--version"], cwd=self.root, env=environment, text=True
        )
        return re.search(r"\d+\.\d+", said)[0]

    def write(self, name, lines):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text("".join(f"{line}\n" for line in lines))

    def close(self):
        pass


class Ours(Tool):
    name, program, options, output = "ipubuild", DOIT, ("build:t",), "build/t/joined"

    def version(self):
        return ""

    def set_up(self):
        shutil.copy(Path(__file__).parents[2] / "examples/cc/dodo.py", self.root)
        stages = {
            name: {"run": ["cp", source, name], "inputs": [source], "outputs": [name]}
            for name, source in COPIES.items()
        }
        stages["join"] = {"run": ["sh", "-c", JOIN], "inputs": ["big"], "outputs": ["joined"]}
        stages["join"]["needs"] = list(COPIES)
        tables = [
            [f"[stage.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
            for name, table in stages.items()
        ]
        self.write("rules/t.toml", map("\n".join, tables))


class Doit(Tool):
    name, program = "plain doit", DOIT

    def set_up(self):
        tasks = [(name, f"cp {source} {name}", [source]) for name, source in COPIES.items()]
        lines = [
            "def task_step():",
            f"    for name, action, needs in {[*tasks, ('joined', JOIN, JOINED)]}:",
            "        yield dict(name=name, actions=[action], file_dep=needs, targets=[name])",
        ]
        self.write("dodo.py", lines)


class Ninja(Tool):
    name, program = "Ninja", ("ninja",)

    def set_up(self):
        rules = ["rule copy\n  command = cp $in $out", "rule join\n  command = cat $in > $out"]
        steps = [f"build {name}: copy {source}" for name, source in COPIES.items()]
        self.write("build.ninja", [*rules, *steps, f"build joined: join {' '.join(JOINED)}"])


class Bazel(Tool):
    """With a warm server and a disk cache."""

    name, program, output = "Bazel", ("bazel",), "bazel-bin/joined"

    def set_up(self):
        libraries = Path(shutil.which("bazel")).resolve().parents[1] / "lib"  # conda-forge's build needs it.
        self.environment = {"LD_LIBRARY_PATH": str(libraries)}
        self.startup = ("--nohome_rc", "--nosystem_rc", f"--output_user_root={self.root}.bazel")
        self.options = (*self.startup, "build", "//:join", f"--disk_cache={self.root}.cache")
        self.options += ("--action_env=LD_LIBRARY_PATH", "--spawn_strategy=local")
        self.options += ("--experimental_repository_disable_download",)
        self.write("WORKSPACE", [])
        rule = 'genrule(name="{}", srcs={}, outs=["{}"], cmd="{}")'.format
        steps = [rule(f"copy_{name}", [source], name, "cp $< $@") for name, source in COPIES.items()]
        self.write("BUILD", [*steps, rule("join", JOINED, "joined", "cat $(SRCS) > $@")])

    def close(self):
        self.call(*self.startup, "clean", "--expunge")  # It also stops the server.


class Snakemake(Tool):
    name, program, options = "Snakemake", ("snakemake",), ("--cores", "all", "--quiet")

    def set_up(self):
        self.environment = {"XDG_CACHE_HOME": f"{self.root}.cache"}
        rule = "rule {}:\n    input: {!r}\n    output: {!r}\n    shell: {!r}".format
        join = rule("join", JOINED, "joined", "cat {input} > {output}")
        self.write("Snakefile", [join, rule("copy", "src/{n}", "o{n}", "cp {input} {output}")])


class Dvc(Tool):
    name, program, options = "DVC", ("dvc",), ("repro", "--quiet")

    def set_up(self):
        self.environment = {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": f"{self.root}.cache"}
        self.write(".dvc/config", ["[core]", "no_scm = true", "analytics = false", "check_update = false"])
        stages = {
            name: {"cmd": f"cp {source} {name}", "deps": [source], "outs": [name]}
            for name, source in COPIES.items()
        }
        stages["join"] = {"cmd": JOIN, "deps": JOINED, "outs": ["joined"]}
        self.write("dvc.yaml", [json.dumps({"stages": stages})])


def built(tool, text=None):
    """Times a build after giving the first input this text, and checks what it made."""
    if text:
        tool.write("src/0", [text])
    os.sync()  # So that no build pays for an earlier one's writes.
    seconds = tool.call(*tool.options)
    wanted = blake3()
    for name in (*COPIES.values(), "big"):
        wanted.update_mmap(tool.root / name)
    if blake3().update_mmap(tool.root / tool.output).digest() != wanted.digest():
        sys.exit(f"{tool.name} built the wrong bytes.")
    return seconds


def run(folder, options):
    chance = random.Random(0)
    with (folder / "big").open("wb") as file:
        file.writelines(chance.randbytes(BIG // 100) for _ in range(100))
    figures = {}
    heading("Seconds", "no-op", "one input edited", "back to an earlier input")
    for kind in Ours, Ninja, Doit, Bazel, Snakemake, Dvc:
        if not kind.is_installed():
            row(kind.name, "not installed", "", "")
            continue
        with ExitStack() as stack:
            tool = kind(folder / kind.__name__)
            tool.root.mkdir()
            stack.callback(shutil.rmtree, tool.root)
            shutil.copy(folder / "big", tool.root)
            for source in COPIES.values():
                tool.write(source, [source])
            tool.set_up()
            stack.callback(tool.close)
            built(tool, "first")
            built(tool)
            no_ops = [built(tool) for _ in range(3 * options.runs)]
            pairs = [(built(tool, f"edit {turn}"), built(tool, "first")) for turn in range(options.runs)]
            figures[kind.name] = [median(no_ops), *map(median, zip(*pairs, strict=True))]
            row(f"{kind.name} {tool.version()}".strip(), *(f"{each:.3f}" for each in figures[kind.name]))
    ours = figures["ipubuild"]
    print(f"\nThe no-op takes {ours[0] / figures['plain doit'][0]:.2f} times plain doit's.")
    if peers := [name for name in CACHING if name in figures]:
        edit, back = (ours[column] / min(figures[name][column] for name in peers) for column in (1, 2))
        print(f"An edit takes {edit:.2f} and going back {back:.2f} times the best of {', '.join(peers)}.")
