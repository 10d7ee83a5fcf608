"""Plays a long random history, in which each build must equal a clean one. CI plays only short ones.

python ci/history.py EVENTS [SEED]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import histories


def main(events, seed=0):
    with tempfile.TemporaryDirectory() as folder:
        played, checked = histories.play(Path(folder), int(seed), int(events))
    print(f"{played.total():,} events, and every build equalled a clean one: {dict(played | checked)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
