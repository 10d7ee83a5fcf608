"""Installs ipubuild as users do, each way in a clean environment, and compares its packages with ours.

python ci/installs.py [TARGET ...]
"""

import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STRAYS = ("vit.lock", "vit.recipe.1.json", "vit.revision.json")
OWN_DODO = """
import ipubuild

DOIT_CONFIG = {"verbosity": 2}

def task_size():
    return {"actions": ["wc -c <build/mlp/mlp.ipupkg >size"], "task_dep": ["build:mlp"]}

def task_ipubuild():
    return ipubuild.tasks()
"""


def run(*command, cwd, **variables):
    ours = ("IPUBUILD_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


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


def environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder, cwd=ROOT)
    pins = ROOT / "constraints.txt"
    run(folder / "bin/pip", "install", "--no-compile", "--constraint", pins, requirement, cwd=folder)
    return folder / "bin"


def wheel(source, folder):
    """`build` makes it from the sdist, so both must be whole."""
    run(environment(folder / "builder", "build") / "python", "-m", "build", "-o", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


def check(way, requirement, folder, checkout, targets):
    programs, project = environment(folder / "venv", requirement), folder / "mön projet"
    (installed,) = folder.glob("venv/lib/*/site-packages/ipubuild")
    for name in run("git", "ls-files", cwd=checkout / "ipubuild").splitlines():
        require((installed / name).exists(), f"{way}: ipubuild/{name} is not installed")
    for name in STRAYS:
        require(not list(installed.rglob(name)), f"{way}: {name} is installed")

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


def main(targets):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkout = repository(folder / "checkout")
        built = wheel(checkout, folder)
        builds = [f"build:{target}" for target in targets]
        run(sys.executable, "-m", "doit", *builds, cwd=checkout, PYTHONPATH=str(checkout))
        for way, requirement in {"wheel": built, "git": f"git+{checkout.as_uri()}"}.items():
            check(way, requirement, folder / way, checkout, targets)
            shutil.rmtree(folder / way)


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp", "vit"])
