"""Builds and gates examples/cargo, edits its compiler, fetches it into a second clone, and bisects it.

python ci/cargo.py
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples import ROOT, Clone, ran, require, run

SOURCE = ROOT / "examples/cargo"
MODELS = "linear", "maxout", "mlp"
CARGO = {"compiler/cargo", "compiler/test"}
PACKAGES = {f"models/package/models/{model}.model" for model in MODELS}
CARDS = {f"models/card/models/{model}.model" for model in MODELS}
GATE = {
    "compiler": {"check": "skipped", "repro": "passed", "validate": "passed"},
    "models": {"check": "passed", "repro": "passed", "validate": "passed", "figures": "passed"},
}


def developer(team, name):
    """A clone whose home has a copy of rustup and of the toolchain, less its documentation."""
    clone = Clone(team, name, "models")
    toolchain = Path(run("rustc", "--print", "sysroot", cwd=SOURCE).strip())
    rustup, cargo = clone.home / ".rustup", clone.home / ".cargo"
    shutil.copytree(toolchain, rustup / "toolchains" / toolchain.name, ignore=shutil.ignore_patterns("share"))
    (rustup / "settings.toml").write_text(f'version = "12"\ndefault_toolchain = "{toolchain.name}"\n')
    (cargo / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("rustup"), cargo / "bin")
    for proxy in "cargo", "rustc", "rustdoc":
        (cargo / "bin" / proxy).symlink_to("rustup")
    path = f"{cargo}/bin:{clone.variables['PATH']}"
    clone.variables |= {"PATH": path, "RUSTUP_HOME": str(rustup), "CARGO_HOME": str(cargo)}
    return clone


def edit(clone, name, old, new):
    file = clone.root / "crates" / name
    require(old in file.read_text(), f"{name} no longer has {old!r}.")
    file.write_text(file.read_text().replace(old, new))


def require_ran(stages, expected, occasion):
    require(ran(stages) == expected, f"{occasion} ran {sorted(ran(stages))}, and not {sorted(expected)}.")


def require_failure(clone, *arguments, saying):
    try:
        clone.doit(*arguments)
    except SystemExit as failure:
        require(saying in str(failure), f"It should have said {saying!r}. {failure}")
    else:
        sys.exit(f"doit {' '.join(arguments)} should have failed.")


def publish(clone):
    """Builds and gates the example as it is committed, with its lock."""
    clone.start_from(SOURCE)
    clone.commit()
    require_ran(clone.build(), CARGO | PACKAGES | CARDS, "With empty caches, the build")
    require_ran(clone.build(), set(), "A second build")
    clone.doit("gate")
    checks = {target: {} for target in GATE}
    for check in clone.report("gate")["checks"]:
        checks[check["target"]][check["check"]] = check["status"]
    require(checks == GATE, f"The gate gave {checks}.")
    clone.doit("lock")
    changed = run("git", "status", "--porcelain", cwd=clone.root)
    require(not changed, f"Building changed the work tree:\n{changed}")


def refactor(clone):
    """Both programs change, and no package does."""
    edit(clone, "compiler/src/main.rs", "usage:", "Usage:")
    edit(clone, "runner/src/main.rs", "usage:", "Usage:")
    require_ran(clone.build(), CARGO | PACKAGES, "A refactor")
    logs = clone.doit("log:models")
    require(logs.count("generated 0 of") == len(MODELS), f"The kernel cache was lost:\n{logs}")
    compiled = set(re.findall(r"Compiling (\w+)", logs))
    require(compiled == {"compiler", "runner"}, f"A refactor recompiled {sorted(compiled)}.")
    clone.doit("compare", "base=HEAD")
    compared = clone.report("compare")
    require(compared["identical"] and "models" in str(compared["targets"]), f"compare gave {compared}.")


def miscompile(clone):
    """The kernel cache holds the sound kernel, and only one model pools."""
    before = clone.delivered()
    edit(clone, "kernels/src/generate.rs", "i32::MIN", "0")
    require_failure(clone, "build:models", saying="and should be")
    stages = {row["name"]: row for row in clone.report("last-run")["stages"]}
    tested = ran(stages) & CARDS
    require(tested == {"models/card/models/maxout.model"}, f"A fault in pooling tested {sorted(tested)}.")
    require_failure(clone, "compare", "base=HEAD", saying="maxout.pkg")
    run("git", "checkout", ".", cwd=clone.root)
    require_ran(clone.build(), set(), "Going back")
    require(clone.delivered() == before, "Going back delivered other packages.")


def slow_down(clone):
    """Less unrolling is right, and costs cycles. It returns the commit."""
    edit(clone, "kernels/src/generate.rs", "UNROLLED: usize = 4", "UNROLLED: usize = 1")
    require_failure(clone, "lock:models", saying="worse by more than its tolerance")
    require_failure(clone, "gate:models", "base=HEAD", saying="file changed: crates/kernels/src/generate.rs")
    clone.doit("lock:models", "accept=cycles")
    clone.commit()
    require("(+" in clone.doit("history:models"), "The history does not show the slowdown.")
    return run("git", "rev-parse", "HEAD", cwd=clone.root)


def main():
    started = time.monotonic()
    subprocess.run(["cargo", "fmt", "--check"], cwd=SOURCE, check=True)
    with tempfile.TemporaryDirectory() as folder:
        team = Path(folder)
        (team / "remote").mkdir()
        first, second = developer(team, "first"), developer(team, "else/where/second")
        publish(first)
        refactor(first)
        miscompile(first)
        run("git", "clone", first.root, second.root, cwd=team)
        shutil.rmtree(first.home)
        require_ran(second.build(), set(), "The second clone")
        packages = second.delivered()
        require(set(packages) >= {f"models/{model}.pkg" for model in MODELS}, f"It delivered {packages}.")
        require(packages == first.delivered(), "The clones delivered different files.")
        slow = slow_down(second)
        third = developer(team, "third")
        run("git", "clone", second.root, third.root, cwd=team)
        said = third.doit("bisect:models", "good=HEAD^", "figure=cycles")
        require(
            said.endswith(slow) and "Stages run: 0." in said, f"With the team's cache, bisect said:\n{said}"
        )
    print(f"cargo: built, gated, edited, fetched and bisected in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
