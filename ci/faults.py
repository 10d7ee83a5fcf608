"""Builds under faults, and checks after each that the next build is right and leaves nothing behind.

    python ci/faults.py kills 200
    python ci/faults.py crowd 8
    unshare -rm sh -c 'mount -t tmpfs -o size=64m none /mnt && python ci/faults.py full 40 --folder /mnt'

`full` fills the file system that --folder is on, so it refuses one with more than 256 MB free.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

PARTS, PART_SIZE = 4, 1_000_000
MOST_FILLED = 256 << 20


class Checkout:
    def __init__(self, root, store):
        self.root = Path(shutil.copytree(Path(__file__).with_name("faulted"), root))
        self.store = store / "v1"
        self.environment = {name: text for name, text in os.environ.items() if name != "IPUBUILD_REMOTE"}
        self.environment |= {"IPUBUILD_CACHE_DIR": str(store), "PYTHONDONTWRITEBYTECODE": "1"}
        self.seeds = []

    def edit(self, chance):
        """Mostly new work, and now and then a part that an earlier build may have made."""
        self.seeds = [str(chance.randrange(chance.choice([5, 10**9, 10**9]))) for _ in range(PARTS)]
        (self.root / "seeds.txt").write_text(" ".join(self.seeds))

    def start(self, *tasks):
        return subprocess.Popen(
            [sys.executable, "-m", "doit", *tasks],
            cwd=self.root,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def doit(self, *tasks):
        return finish(self.start(*tasks))

    def rows(self):
        return json.loads((self.root / "build/last-run.json").read_text())["stages"]

    def check_outputs(self):
        whole = b"head" + b"".join(random.Random(seed).randbytes(PART_SIZE) for seed in self.seeds)
        seeds = " ".join(self.seeds).encode()
        expected = {"t/whole": whole, "t/ends/last": whole[-300_000:], "t/ends/seeds.txt": seeds}
        build = self.root / "build"
        found = {str(path.relative_to(build)): path for path in build.rglob("*") if path.is_file()}
        require(found.keys() == {*expected, "last-run.json", ".t.delivered"}, f"build/ holds {list(found)}")
        require(all(found[name].read_bytes() == data for name, data in expected.items()), "wrong bytes")

    def check_store(self):
        leaked = [
            *self.store.glob("sessions/*"),
            *self.store.glob("locks/*"),
            *self.root.glob("build/*.staging"),
        ]
        require(not leaked, f"left behind: {leaked}")
        said = self.doit("cache:verify", "cache:gc")
        require("Damaged: 0." in said and "Freed 0 bytes." in said, said)

    def check_next_build(self):
        self.doit("build:t")
        self.check_outputs()
        self.check_store()


def require(condition, fault):
    if not condition:
        sys.exit(f"FAILED: {fault}")


def finish(process):
    said = process.communicate(timeout=300)[0]
    require(process.returncode == 0, said)
    return said


def kills(count, folder, chance):
    """SIGKILL, for doit alone or with its commands. Only a kill that lands during a build is counted."""
    checkout = Checkout(folder / "project", folder / "store")
    checkout.edit(chance)
    started = time.monotonic()
    checkout.doit("build:t")
    duration = time.monotonic() - started
    landed = in_session = 0
    while landed < count:
        if chance.random() < 0.1:
            shutil.rmtree(folder / "store")
        checkout.edit(chance)
        build = checkout.start("build:t")
        with suppress(subprocess.TimeoutExpired):
            build.wait(chance.uniform(0.1, 1) * duration)
        if build.returncode is None:
            chance.choice([os.kill, os.killpg])(build.pid, signal.SIGKILL)
        build.communicate(timeout=60)  # It ends once the stages' processes have gone too.
        require(build.returncode in (0, -signal.SIGKILL), f"a build exited with {build.returncode}")
        landed += build.returncode != 0
        in_session += any(checkout.store.glob("sessions/*"))
        checkout.check_next_build()
    return f"{landed} builds killed, {in_session} of them with the store open. Each next build was right."


def full(count, folder, chance):
    require(shutil.disk_usage(folder).free <= MOST_FILLED, "--folder must be on a small file system")
    checkout = Checkout(folder / "project", folder / "store")
    failures = 0
    for attempt in range(count):
        if attempt % 3 == 0:
            shutil.rmtree(folder / "store", ignore_errors=True)
        checkout.edit(chance)
        room = int(chance.choice([30_000, 14 * PART_SIZE]) * chance.random())
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - room))
        build = checkout.start("build:t")
        said = build.communicate(timeout=300)[0]
        (folder / "filler").unlink()
        if build.returncode:
            failures += 1
            require("No space left" in said and "Traceback" not in said, said)
        else:
            checkout.check_outputs()
        checkout.check_next_build()
    require(failures, "no build ran out of room")
    return f"{failures} of {count} builds ran out of room, and said so. Each next build was right."


def crowd(count, folder, chance):
    """Builds at once on one store, in separate checkouts and then in one, with collections beside them."""
    checkouts = [Checkout(folder / f"project {index}", folder / "store") for index in range(count)]
    collections = 0
    for builders in checkouts, count * checkouts[:1]:
        state = chance.random()
        for checkout in checkouts:
            checkout.edit(random.Random(state))
        builds = [checkout.start("build:t") for checkout in builders]
        while any(build.poll() is None for build in builds):
            checkouts[0].doit("cache:gc")
            collections += 1
        lines = [line for build in builds for line in finish(build).splitlines()]
        runs = Counter(line.split()[1] for line in lines if line.startswith("done "))
        keys = {row["key"] for row in checkouts[0].rows()}
        require(
            runs and max(runs.values()) == 1 and len(runs) <= len(keys), f"stages ran more than once: {runs}"
        )
        for checkout in builders:
            checkout.check_outputs()
    checkouts[0].check_store()
    return f"{count} builds at once, twice, agreed and ran each stage once, beside {collections} collections."


def main():
    runs = {run.__name__: run for run in (kills, full, crowd)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fault", choices=runs)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="where to work")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(runs[options.fault](options.count, Path(folder), random.Random(options.seed)))


if __name__ == "__main__":
    main()
