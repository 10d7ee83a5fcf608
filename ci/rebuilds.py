"""Makes each kind of change to a model target, and checks and times exactly which stages run.

    python ci/rebuilds.py rules/siglip.toml

It works in a temporary project, on copies of ipubuild's source and of the checkpoint.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from benching import DOIT, timed

import ipubuild
from ipubuild.models.checkpoints import hub
from ipubuild.workflows.init import init

PLACE = "ipubuild/compiler/backend/place.py"
TIMING = "ipubuild/compiler/backend/timing.py"  # A helper that only `schedule` reaches.
KERNEL, HEADER = "ipubuild/kernels/layernorm.c", "ipubuild/kernels/exponential.h"
REFACTOR = "\n\ndef _refactored():\n    return 1\n"
LAYER = r"vision_model\.encoder\.layers\.1\.mlp\.fc1\.weight"


class Project:
    def __init__(self, root, rule):
        self.root = root
        list(init(root))
        source = Path(ipubuild.__file__).parent
        shutil.copytree(source, root / "ipubuild", ignore=shutil.ignore_patterns("__pycache__"))
        text = rule.read_text()
        entries = tomllib.loads(text)
        checkpoint = rule.parent.parent / entries["model"]
        if not checkpoint.is_dir():
            cache = hub.folders(root)["cache"]
            snapshot = hub.Snapshot(cache, entries["model"], entries["revision"], lambda *_: None)
            snapshot.with_configs()
            checkpoint = snapshot.with_tensors()
        shutil.copytree(checkpoint, root / "checkpoint", copy_function=shutil.copyfile)
        for name in "t", "second":
            (root / f"rules/{name}.toml").write_text(re.sub(r"(?m)^model *=.*", 'model = "checkpoint"', text))
            for beside in rule.parent.glob(f"{rule.stem}.*.json"):
                shutil.copy(beside, root / "rules" / beside.name.replace(rule.stem, name, 1))
        self.originals = {}
        self.stages = {}

    def build(self, target="t"):
        seconds = timed([*DOIT, f"build:{target}"], self.root)
        return self.ran(), seconds

    def ran(self):
        rows = json.loads((self.root / "build/last-run.json").read_text())["stages"]
        self.stages = {row["name"].partition("/")[2]: row for row in rows}
        return {name for name, row in self.stages.items() if row["outcome"] == "ran"}

    def append(self, name, text):
        path = self.root / name
        self.originals.setdefault(name, path.read_text())
        path.write_text(path.read_text() + text)

    def revert(self):
        while self.originals:
            name, text = self.originals.popitem()
            (self.root / name).write_text(text)

    def kernels(self, *kinds):
        found = {
            name for name in self.stages if name.startswith("kernel/") and re.search("|".join(kinds), name)
        }
        assert found, f"the model has no {kinds} kernel"
        return found

    def flip(self, pattern):
        """Negates the start of a tensor in place, and returns its name. Twice undoes it."""
        for file in sorted((self.root / "checkpoint").glob("*.safetensors")):
            with file.open("r+b") as stream:
                size = int.from_bytes(stream.read(8), "little")
                for name, entry in json.loads(stream.read(size)).items():
                    if re.search(pattern, name):
                        width = 4 if entry["dtype"] == "F32" else 2
                        stream.seek(8 + size + entry["data_offsets"][0])
                        values = bytearray(stream.read(16 * width))
                        for sign in range(width - 1, len(values), width):
                            values[sign] ^= 0x80
                        stream.seek(-len(values), os.SEEK_CUR)
                        stream.write(values)
                        return name
        sys.exit(f"The checkpoint has no tensor like {pattern}.")

    def save_again(self):
        file = min((self.root / "checkpoint").glob("*.safetensors"))
        with file.open("rb") as old, file.with_suffix(".new").open("wb") as new:
            header = old.read(int.from_bytes(old.read(8), "little")) + b" " * 64
            new.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(old, new)
        file.with_suffix(".new").replace(file)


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
    yield "a header, with the same objects", project.kernels("gelu", "softmax", "merge"), Path(HEADER).name
    project.append(KERNEL, '__attribute__((export_name("spare"))) int spare(void) { return 1; }\n')
    yield "a kernel's code", {*project.kernels("layernorm"), "link", "package"}, Path(KERNEL).name
    tensor = project.flip(LAYER).removeprefix("vision_model.")
    yield "one layer's tensors", {"source", "weights/*", "package"}, tensor
    project.flip(LAYER)
    project.revert()
    yield "back to the first state", set(), ""
    project.flip(r"text_model\..*weight")
    yield "only the text tower", {"source"}, ".safetensors"
    project.save_again()
    yield "the same tensors saved again", {"source"}, ".safetensors"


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
    yield "a second target, on one tile fewer", ran, seconds, "" if is_right else "expected no known kernel"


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
