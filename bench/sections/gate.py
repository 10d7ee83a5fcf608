"""`doit gate` on the release's targets from an empty store, once for each version, as it takes minutes."""

import shutil

from bench.measure import heading, row, timed
from bench.release import CHECKOUT, ROOT, release


def run(folder, options):
    targets = [rule.stem for rule in release().root.glob("rules/*.toml")]
    seconds = []
    for version in CHECKOUT, release():
        (root := folder / version.name).joinpath("rules").mkdir(parents=True)
        shutil.copy(ROOT / "examples/cc/dodo.py", root)
        for file in version.root.glob("rules/*"):
            if file.name.partition(".")[0] in targets:
                shutil.copy(file, root / "rules")
        seconds.append(timed([*version.doit, "gate"], root))
    heading("Work", "Seconds", release().name, "Ratio")
    row(f"`gate` on {len(targets)} targets", *seconds, seconds[0] / seconds[1])
