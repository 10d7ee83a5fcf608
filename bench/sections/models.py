"""Cold builds of real ONNX exports, and `calibrate` and `validate`, in turn with the last release."""

import shutil
import subprocess
from functools import partial

from bench.exports import EXPORTS, RESNET, UNAVAILABLE
from bench.measure import heading, row, timed
from bench.project import empty, warm
from bench.release import CHECKOUT, ROOT, in_turn, release


def compare(title, runs, timings):
    """`timings` has the checkout's last, after the release's if that can do the work."""
    *before, after = in_turn(runs, *timings)
    row(title, *([before[0], after, after / before[0]] if before else ["cannot", after, ""]))


def cold(version, root):
    empty(root)
    warm(root / "model")
    return timed([*version.doit, "build:t"], root)


def following(version, root, first, task):
    """The seconds of a task in a store that holds only what the tasks `first` have made."""
    empty(root)
    timed([*version.doit, *first], root)
    return timed([*version.doit, task], root)


def builds(folder, export, runs):
    """The release takes no tokenizer, which only a decoder needs in order to build."""
    root = export.project(folder / export.name)
    if not root:
        row(f"{export.title}, cold", "", UNAVAILABLE, "")
        return
    rule = root / "rules/t.toml"
    if "generate" not in export.settings:
        rule.write_text(
            "".join(line for line in rule.read_text().splitlines(True) if "tokenizer" not in line)
        )
    is_known = subprocess.run([*release().doit, "t/graph"], cwd=root, capture_output=True).returncode == 0
    versions = [*[release()] * is_known, CHECKOUT]
    compare(f"{export.title}, cold", runs, [partial(cold, version, root) for version in versions])
    shutil.rmtree(root)


def judging(title, root, runs):
    """`root` has the target `t` in FP16, and gets the same model in FP8 and on one tile fewer."""
    rule = (root / "rules/t.toml").read_text()
    (root / "rules/fp8.toml").write_text(rule.replace('"fp16"', '"fp8"'))
    (root / "rules/second.toml").write_text(f"tiles = 1471\n{rule}")
    for words, first, task in [
        ("`calibrate`", ["t/source", "t/graph"], "calibrate:fp8"),
        ("`validate`, once it is built", ["build:t"], "validate:t"),
        ("`validate` of a second package", ["validate:t", "build:second"], "validate:second"),
    ]:
        timings = [partial(following, version, root, first, task) for version in (release(), CHECKOUT)]
        compare(f"{title}: {words}", runs, timings)


def small(root):
    (root / "rules").mkdir(parents=True)
    shutil.copy(ROOT / "examples/chat/dodo.py", root)
    lines = (ROOT / "rules/vit.toml").read_text().replace('"fp8"', '"fp16"').splitlines(True)
    (root / "rules/t.toml").write_text("".join(line for line in lines if not line.startswith("tiles")))
    return root


def run(folder, options):
    heading("Work", f"{release().name}, s", f"{CHECKOUT.name}, s", "Ratio")
    for export in EXPORTS:
        builds(folder, export, options.runs)
    judging("`vit`", small(folder / "small"), options.runs)
    if root := RESNET.project(folder / "large"):
        judging(RESNET.title, root, options.runs)
    else:
        row(f"{RESNET.title}: `calibrate` and `validate`", "", UNAVAILABLE, "")
