"""Builds and gates the examples that wrap outside tools, and fetches each into a second clone.

python ci/examples.py [EXAMPLE ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from blake3 import blake3

ROOT = Path(__file__).resolve().parent.parent
HEADER = "src/c/enc/cluster.h"


def require(holds, complaint):
    if not holds:
        sys.exit(complaint)


def run(*command, cwd, **variables):
    ours = ("IPUBUILD_", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Clone:
    """A developer's checkout and home. The remote and any installed tools lie in `team`."""

    def __init__(self, team, name, target):
        self.root, self.home, self.target = team / name, team / f"{Path(name).name}-home", target
        self.home.mkdir()
        path = [team / "tools/bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.variables = {"PATH": os.pathsep.join(map(str, path)), "IPUBUILD_REMOTE": str(team / "remote")}

    def fetch(self):
        run(sys.executable, "fetch.py", cwd=self.root)

    def doit(self, *arguments):
        return run(
            sys.executable, "-m", "doit", *arguments, cwd=self.root, HOME=str(self.home), **self.variables
        )

    def start_from(self, source):
        """Makes it a new repository, with the example's files as git has them."""
        for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=source).split("\0")[:-1]:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, self.root / name)
        run("git", "init", cwd=self.root)

    def commit(self):
        identity = ["-c", "user.name=ci", "-c", "user.email=ci@localhost", "-c", "commit.gpgsign=false"]
        run("git", "add", ".", cwd=self.root)
        run("git", *identity, "commit", "-m", "Example", cwd=self.root)

    def build(self, *arguments):
        """Each stage's row in the build's report, by name."""
        self.doit(f"build:{self.target}", *arguments)
        return {row["name"]: row for row in self.report("last-run")["stages"]}

    def report(self, name):
        return json.loads((self.root / f"build/{name}.json").read_text())

    def delivered(self):
        """A link's target or a file's digest, by name."""
        folder = self.root / "build" / self.target
        return {
            str(path.relative_to(folder)): (
                str(path.readlink()) if path.is_symlink() else blake3(path.read_bytes()).hexdigest()
            )
            for path in folder.rglob("*")
            if path.is_symlink() or path.is_file()
        }


def ran(stages):
    return {name for name, row in stages.items() if row["outcome"] == "ran"}


def shared(example, target, team):
    """Builds, locks and gates in one clone. Returns a second, which has fetched it all, and its stages."""
    first, second = Clone(team, "first", target), Clone(team, "else/where/second", target)
    source = ROOT / "examples" / example
    first.start_from(source)
    (team / "remote").mkdir()
    first.fetch()
    made = first.build()
    require(ran(made) == set(made), f"With empty caches, only these ran: {sorted(ran(made))}")
    verdicts = [row.get("passed") for name, row in made.items() if name.split("/")[1] == "test"]
    require(verdicts and all(verdicts), f"The verdicts are {verdicts}.")
    again = ran(first.build())
    require(not again, f"A second build ran {sorted(again)}.")

    first.doit("lock")
    first.doit("gate")
    checks = {check["check"]: check["status"] for check in first.report("gate")["checks"]}
    require(checks == dict.fromkeys(("check", "repro", "validate"), "passed"), f"The gate gave {checks}.")
    first.commit()
    run("git", "clone", ".", second.root, cwd=first.root)
    committed = set(run("git", "ls-files", cwd=second.root).split())
    strays = {name for name in committed if not (source / name).exists()} - {f"rules/{target}.lock"}
    require(not strays, f"The example's .gitignore lets through {sorted(strays)[:5]}.")

    second.fetch()
    fetched = second.build()
    require(not ran(fetched), f"The second clone ran {sorted(ran(fetched))}.")
    require(set(fetched) == set(made), f"Only one clone has {sorted(set(fetched) ^ set(made))}.")
    require(second.delivered() == first.delivered(), "The clones delivered different files.")
    second.doit("check")
    return second, set(made)


def brotli(team):
    clone, stages = shared("brotli", "brotli", team)
    files = clone.delivered()
    require({"lib/libbrotli.a", "lib/libbrotli.so.1.2.1"} <= set(files), f"It delivered {sorted(files)}.")
    links = [files.get(f"lib/libbrotli.so{suffix}") for suffix in ("", ".1")]
    require(links == ["libbrotli.so.1", "libbrotli.so.1.2.1"], f"The version links lead to {links}.")

    objects = {name: name.split("/", 2)[2] for name in stages if name.startswith("brotli/object/")}
    readers = set()
    for name, file in objects.items():
        read = run("cc", "-O2", "-fPIC", "-Isrc/c/include", "-MM", file, cwd=clone.root).split()
        if HEADER in map(os.path.normpath, read):
            readers.add(name)
    require(len(objects) >= 20 and 1 < len(readers) < len(objects), f"{HEADER} is read by {sorted(readers)}.")
    with (clone.root / HEADER).open("a") as header:
        header.write("/* The objects come out the same, so nothing after them runs. */\n")
    rebuilt = ran(clone.build())
    require(rebuilt == readers, f"{HEADER} is read by {sorted(readers)}, and its edit ran {sorted(rebuilt)}.")


def iree(team):
    run(sys.executable, "-m", "venv", "--without-pip", "tools", cwd=team)
    pins = ["--requirement", "examples/iree/requirements.txt", "--constraint", "constraints.txt"]
    run(sys.executable, "-m", "pip", "--python", team / "tools/bin/python", "install", *pins, cwd=ROOT)
    clone, _ = shared("iree", "minilm", team)
    require("minilm.vmfb" in clone.delivered(), f"It delivered {sorted(clone.delivered())}.")


def main(names):
    examples = {"brotli": brotli, "iree": iree}
    require(set(names) <= set(examples), f"Choose from {', '.join(examples)}.")
    for name in names or examples:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            examples[name](Path(folder))
        print(f"{name}: built, gated and fetched in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
