"""A model target to make changes to, with copies of its checkpoint and of ipubuild's source."""

import json
import os
import re
import shutil
import sys
import tomllib

from bench.measure import timed
from bench.release import CHECKOUT, ROOT
from ipubuild.core.store.streams import file_digest
from ipubuild.init import init
from ipubuild.ipu.models.checkpoints import hub, layout

REFACTOR = "\n\ndef _refactored():\n    return 1\n"
LAYER = r"vision_model\.encoder\.layers\.1\.mlp\.fc1\.weight"


def _checkpoint(root, rule):
    entries = tomllib.loads(rule.read_text())
    if (folder := rule.parent.parent / entries["model"]).is_dir():
        return folder
    snapshot = hub.Snapshot(
        hub.folders(root)["cache"], entries["model"], entries["revision"], lambda *_: None
    )
    for name in layout.CONFIG, layout.PROCESSOR, layout.PREPROCESSOR:
        snapshot.fetch_one_of(name)
    return snapshot.with_tensors()


def empty(root):
    for name in "cache/store", "build":
        shutil.rmtree(root / name, ignore_errors=True)


def warm(folder):
    """Reads its files, and finishes all writes, so that no build waits for the disk on another's account."""
    for file in folder.iterdir():
        file_digest(file)
    os.sync()


class Project:
    def __init__(self, root, rule, version=CHECKOUT, beside=None):
        """It shares the checkpoint of the project `beside`. Each version has its own copy of our rules."""
        self.root, self.version = root, version
        list(init(root))
        shutil.copytree(
            version.root / "ipubuild", root / "ipubuild", ignore=shutil.ignore_patterns("__pycache__")
        )
        if beside:
            shutil.copytree(beside.root / "checkpoint", root / "checkpoint", copy_function=os.link)
        else:
            shutil.copytree(_checkpoint(root, rule), root / "checkpoint", copy_function=shutil.copyfile)
        rule = version.root / "rules" / rule.name if rule.parent == ROOT / "rules" else rule
        text = rule.read_text()
        for name in "t", "second":
            (root / f"rules/{name}.toml").write_text(re.sub(r"(?m)^model *=.*", 'model = "checkpoint"', text))
            for saved in rule.parent.glob(f"{rule.stem}.*.json"):
                shutil.copy(saved, root / "rules" / saved.name.replace(rule.stem, name, 1))
        self.originals = {}
        self.stages = {}

    def build(self, target="t", variables=()):
        seconds = timed([*self.version.doit, f"build:{target}", *variables], self.root)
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
