"""Runs random graphs of elementwise and row-wise operators beside ONNX Runtime.

python ci/numerics.py COUNT [FIRST_SEED]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_numerics import outcome


def main(count, first=0):
    seeds = range(int(first), int(first) + int(count))
    with ProcessPoolExecutor() as pool:
        outcomes = dict(zip(seeds, pool.map(outcome, seeds, chunksize=10), strict=True))
    print(", ".join(f"{total:,} {name}" for name, total in Counter(outcomes.values()).most_common()))
    if wrong := [seed for seed in seeds if outcomes[seed] == "wrong"]:
        sys.exit(f"These seeds are wrong: {wrong}")


if __name__ == "__main__":
    main(*sys.argv[1:])
