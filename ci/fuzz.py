"""Fuzzes the readers of a package, which should be small.

python ci/fuzz.py PKG [MUTANTS [FIRST_SEED]]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import damage


def main(package, mutants=500, first=0):
    seeds = range(int(first), int(first) + int(mutants))
    with tempfile.TemporaryDirectory() as folder:
        for kind in (damage.torn, damage.resealed):
            ran = list(damage.trials(Path(package), Path(folder, "mutant.ipupkg"), kind, seeds)).count(None)
            print(f"{kind.__name__}: {len(seeds) - ran} refused, {ran} ran, none crashed", flush=True)
            if ran and kind is damage.torn:
                sys.exit("A torn package got past the checksums.")


if __name__ == "__main__":
    main(*sys.argv[1:])
