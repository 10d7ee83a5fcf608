"""Installs ipubuild as users do, each way in a clean environment, and compares its packages with ours.

It also installs the core alone, which must be small, do all but compile, and say what a model needs.

python ci/installs.py [TARGET ...]
"""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STRAYS = ("vit.lock", "vit.recipe.1.json", "vit.revision.json")
CORE_MEGABYTES = 120
ADVICE = "pip uninstall ipubuild-core"
EVERY_IMPORT = """
import importlib, pkgutil
import ipubuild.core
from ipubuild import *

for module in pkgutil.walk_packages(ipubuild.core.__path__, "ipubuild.core."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name in ("boto3", "botocore", "distributed"), f"{module.name}: {error}"
"""
OWN_DODO = """
import ipubuild

DOIT_CONFIG = {"verbosity": 2}

def task_size():
    return {"actions": ["wc -c <build/mlp/mlp.ipupkg >size"], "task_dep": ["build:mlp"]}

def task_ipubuild():
    return ipubuild.tasks()
"""


def run(*command, cwd, fails=False, **variables):
    """What it printed, or if it is meant to fail, what it complained of."""
    ours = ("IPUBUILD_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    ending = f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    require(bool(done.returncode) == fails, ending)
    return done.stdout + done.stderr if fails else done.stdout


def require(holds, complaint):
    if not holds:
        sys.exit(complaint)


def repository(folder):
    """The checkout as it is now, committed, with files in rules/ that no new project should get."""
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for name in STRAYS:
        (folder / "rules" / name).write_text("{}")
    identity = ["-c", "user.name=ci", "-c", "user.email=ci@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Checkout"]):
        run("git", *command, cwd=folder)
    return folder


def environment(folder, requirement, bytecode="--no-compile"):
    run(sys.executable, "-m", "venv", folder, cwd=ROOT)
    pins = ROOT / "constraints.txt"
    run(folder / "bin/pip", "install", bytecode, "--constraint", pins, requirement, cwd=folder)
    return folder / "bin"


def wheel(builder, source, folder):
    """`build` makes it from the sdist, so both must be whole."""
    run(builder / "python", "-m", "build", "-o", folder, source, cwd=builder)
    return next(folder.glob("*.whl"))


def check_files(way, folder, checkout):
    (installed,) = folder.glob("venv/lib/*/site-packages/ipubuild")
    for name in run("git", "ls-files", cwd=checkout / "ipubuild").splitlines():
        require((installed / name).exists(), f"{way}: ipubuild/{name} is not installed")
    for name in STRAYS:
        require(not list(installed.rglob(name)), f"{way}: {name} is installed")
    for name in run("git", "ls-files", "*.toml", "*.json", cwd=checkout / "rules").splitlines():
        require(name in STRAYS or (installed / "starter" / name).exists(), f"{way}: {name} is not installed")


def check(way, programs, folder, checkout, targets):
    project = folder / "mön projet"
    check_files(way, folder, checkout)
    run(programs / "ipubuild", "init", project, cwd=folder)
    for target in targets:
        run(programs / "doit", f"build:{target}", f"report:{target}", cwd=project)
        package = f"build/{target}/{target}.ipupkg"
        same = filecmp.cmp(project / package, checkout / package, shallow=False)
        require(same, f"{way}: {package} differs from the checkout's")
    run(programs / "doit", "validate:vit", cwd=project)

    existing = folder / "existing"
    existing.mkdir()
    (existing / "dodo.py").write_text(OWN_DODO)
    run(programs / "ipubuild", "init", cwd=existing)
    run(programs / "doit", "size", cwd=existing)
    size = (existing / "build/mlp/mlp.ipupkg").stat().st_size
    require(int((existing / "size").read_text()) == size, f"{way}: the existing dodo.py's task did not run")
    print(f"{way}: {', '.join(targets)} have the checkout's bytes, and an existing dodo.py works", flush=True)


def check_core(way, programs, folder, checkout):
    size = int(run("du", "-sk", programs.parent, cwd=folder).split()[0]) * 1024 / 1e6
    require(size < CORE_MEGABYTES, f"{way}: the environment takes {size:.0f} MB")
    check_files(way, folder, checkout)
    version = run(programs / "ipubuild", "--version", cwd=folder)
    require(version.startswith("ipubuild-core "), f"{way}: its version is {version}")
    cc, words = (shutil.copytree(checkout / "examples" / name, folder / name) for name in ("cc", "words"))
    (folder / "remote").mkdir()
    run(programs / "doit", "build:words", cwd=words, IPUBUILD_REMOTE=str(folder / "remote"))
    run(programs / "doit", "lock", cwd=cc)
    run(programs / "doit", "gate", cwd=cc)
    run(programs / "python", "-c", EVERY_IMPORT, cwd=folder)

    shutil.copy(checkout / "rules/mlp.toml", cc / "rules")
    run(programs / "doit", "list", cwd=cc)
    run(programs / "doit", "build:hello", cwd=cc)
    complaint = run(programs / "doit", "build:mlp", cwd=cc, fails=True)
    require(ADVICE in complaint and "Traceback" not in complaint, f"{way}: a model rule gives {complaint}")
    print(f"{way}: it takes {size:.0f} MB, gates commands, and says what a model needs", flush=True)


def check_sharing(programs, folder, checkout):
    """A team may mix the two installs, so the whole must find the results of the core alone."""
    words = shutil.copytree(checkout / "examples/words", folder / "more words")
    run(programs / "doit", "build:words", cwd=words, IPUBUILD_REMOTE=str(folder / "remote"))
    stages = json.loads((words / "build/last-run.json").read_text())["stages"]
    ran = [stage["name"] for stage in stages if stage["outcome"] == "ran"]
    require(not ran, f"The whole ran {ran}, which the core alone had shared.")


def main(targets):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkout, builder = repository(folder / "checkout"), environment(folder / "builder", "build")
        url = f"git+{checkout.as_uri()}"
        ways = {
            "wheel": (
                wheel(builder, checkout / "ipubuild-core", folder / "core"),
                wheel(builder, checkout, folder),
            ),
            "git": (f"{url}#subdirectory=ipubuild-core", url),
        }
        builds = [f"build:{target}" for target in targets]
        run(sys.executable, "-m", "doit", *builds, cwd=checkout, PYTHONPATH=str(checkout))
        for way, (core, whole) in ways.items():
            venv = folder / way / "venv"
            programs = environment(venv, core, "--compile")  # As users do, since bytecode adds to the size.
            check_core(f"{way}, the core alone", programs, folder / way, checkout)
            if way == "git":  # It follows the advice, and the wheel starts afresh.
                run(programs / "pip", "uninstall", "--yes", "ipubuild-core", cwd=folder)
            else:
                shutil.rmtree(venv)
            check(way, environment(venv, whole), folder / way, checkout, targets)
            check_sharing(programs, folder / way, checkout)
            shutil.rmtree(folder / way)


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp", "vit"])
