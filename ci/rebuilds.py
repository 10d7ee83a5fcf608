"""Makes each kind of change to a model target, and checks and times exactly which stages run.

    python ci/rebuilds.py rules/siglip.toml

It works in a temporary project, on copies of ipubuild's source and of the checkpoint.
"""

import argparse
import os
import re
import sys
import tempfile
import tomllib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.project import LAYER, REFACTOR, Project

PLACE = "ipubuild/ipu/compiler/backend/place.py"
TIMING = "ipubuild/ipu/compiler/backend/timing.py"  # A helper that only `schedule` reaches.
KERNEL, HEADER = "ipubuild/ipu/kernels/layernorm.c", "ipubuild/ipu/kernels/functions.h"


def changes(project):
    """Makes each change, and yields its name, the stages that must run, and words that a reason must have."""
    yield "nothing", set(), ""
    for path in project.root.rglob("*"):
        if "cache" not in path.relative_to(project.root).parts:
            os.utime(path)
    yield "touch every file", set(), ""
    project.root = project.root.rename(project.root.with_name("moved"))
    yield "move the checkout", set(), ""
    for path in [*project.root.glob("ipubuild/**/*.py"), project.root / "rules/t.toml"]:
        path.write_text("# A comment.\n\n" + path.read_text().replace('"""', '"""More words. ', 1))
    yield "comments and docstrings in every module and the rule", set(), ""
    project.append(PLACE, REFACTOR)
    yield "a refactor of placement", {"place"}, PLACE
    project.append(TIMING, "\n_CONSTANT = 1\n")
    yield "a constant in a helper of the scheduler", {"schedule"}, TIMING
    project.append(HEADER, "// A comment.\n")
    yield "a header, with the same objects", project.kernels("add", "gelu"), Path(HEADER).name
    project.append(KERNEL, '__attribute__((export_name("spare"))) int spare(void) { return 1; }\n')
    yield "a kernel's code", {*project.kernels("layernorm"), "link", "package"}, Path(KERNEL).name
    tensor = project.flip(LAYER).removeprefix("vision_model.")
    yield "one layer's tensors", {"source", "weights/*", "package"}, tensor
    project.flip(LAYER)
    project.revert()
    yield "back to the first state", set(), ""
    project.flip(r"text_model\..*weight")
    yield "only the text tower", set(), ""
    project.save_again()
    yield "the same tensors saved again", {"describe", "source"}, ".safetensors"


def measure(folder, rule):
    """Yields each change, what ran, the seconds, and what is wrong with that, if anything."""
    project = Project(folder / "project", rule)
    yield "cold build", *project.build(), ""
    for change, expected, words in changes(project):
        ran, seconds = project.build()
        names = sorted(re.sub(r"^weights/.*", "weights/*", name) for name in ran)
        fault = "" if names == sorted(expected) else f"expected {sorted(expected)}"
        if words and not any(words in project.stages[name]["reason"] for name in ran):
            fault += f" no reason names {words}"
        yield change, ran, seconds, fault
    rule = project.root / "rules/second.toml"
    tiles = tomllib.loads(rule.read_text()).get("tiles", 1472) - 1
    rule.write_text(f"tiles = {tiles}\n" + re.sub(r"(?m)^tiles *=.*", "", rule.read_text()))
    known = project.kernels("")
    ran, seconds = project.build("second")
    is_right = "plan" in ran and known & project.kernels("") and not known & ran
    is_right = is_right and not any(name.startswith("weights/") for name in ran)
    fault = "" if is_right else "expected no known kernel, and no weights"
    yield "a second target, on one tile fewer", ran, seconds, fault


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rule", type=Path, help="a rule with a SigLIP checkpoint, by folder or pinned hub id")
    rule = parser.parse_args().rule.resolve()
    faults = 0
    print("| Change | Stages run | Seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for change, ran, seconds, fault in measure(Path(folder), rule):
            names = ", ".join(sorted(ran)) if len(ran) < 9 else len(ran)
            print(
                f"| {change} | {names or 'none'} | {seconds:.2f} |{fault and ' WRONG: ' + fault}", flush=True
            )
            faults += bool(fault)
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
