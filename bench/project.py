"""A model target to make changes to, with copies of its checkpoint and of ipubuild's source."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import ipubuild
from bench.measure import DOIT, timed
from ipubuild.init import init
from ipubuild.ipu.models.checkpoints import hub, layout

PLACE = "ipubuild/ipu/compiler/backend/place.py"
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
            for name in layout.CONFIG, layout.PROCESSOR, layout.PREPROCESSOR:
                snapshot.fetch_one_of(name)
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
