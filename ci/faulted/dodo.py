"""What ci/faults.py builds: commands, Python stages, a family, a memo and a blob made of parts."""

import ipubuild
from ipubuild import Family, File, Memo, Stage, Target, command

DOIT_CONFIG = ipubuild.doit_config()


def part(name, _):
    return Stage(f"t/part/{name}", "work:part", {"seed": seeds[name], "memo": Memo("runs")}, pool="weights")


seeds = Stage("t/seeds", "work:seeds", {"file": File("seeds.txt")}, split=True)
whole = Stage("t/whole", "work:whole", {"parts": Family("t/part", seeds, part)}, pool="package")
script = "echo >>state/runs; mkdir ends; tail -c 300000 whole >ends/last; cp seeds.txt ends"
ends = command(
    "t/ends",
    ["sh", "-c", script],
    inputs=["seeds.txt"],
    needs=[{"whole": whole}],
    outputs=["ends"],
    scratch="state",
)


def task_ipubuild():
    return ipubuild.tasks(Target("t", {"whole": whole, "ends": ends["ends"]}))
