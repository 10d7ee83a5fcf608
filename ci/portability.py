"""Shows that packages and simulator outputs do not depend on Python's version, SIMD paths or threads.

python ci/portability.py OTHER_PYTHON [TARGET ...]

Both Pythons need ipubuild. Each variant builds every target with an empty store. Last, the other Python must
find on a remote all that this one made.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy._core._multiarray_umath import __cpu_dispatch__

from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.settings import instruction_sets

ROOT = Path(__file__).resolve().parent.parent
SIMULATED = ("mlp", "vit")
CLI = "import sys; from ipubuild.cli import main; sys.exit(main())"
PROBE = """import json, sys
from numpy._core._multiarray_umath import __cpu_dispatch__ as paths, __cpu_features__ as have
print(json.dumps(["%d.%d" % sys.version_info[:2], [path for path in paths if have[path]]]))"""


def variants(other: str) -> dict[str, tuple[str, str, str]]:
    """The Python, the paths that numpy is told not to use, and what the simulator runs its kernels on."""
    native = instruction_sets()
    wide = [path for path in __cpu_dispatch__ if path.startswith("AVX512") or path == "X86_V4"]
    return {
        "as it is": (sys.executable, "", native[0] if native else "wasm"),
        "another Python": (other, "", "wasm"),
        "no AVX-512": (sys.executable, " ".join(wide), "avx2" if "avx2" in native else "wasm"),
        "no AVX-512 or AVX2": (sys.executable, " ".join(__cpu_dispatch__), "baseline"),
    }


def digests(python: str, environment: dict[str, str], targets: list[str], folder: Path) -> dict[str, str]:
    def run(*arguments: str) -> None:
        subprocess.run(
            [python, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True
        )

    copy_project(folder)
    run("-m", "doit", *(f"build:{target}" for target in targets))
    files = {}
    for target in targets:
        files[f"{target} package"] = package = folder / "build" / target / f"{target}.ipupkg"
        if target in SIMULATED:
            content = read(package)
            size = content.preparation.get("size")
            shape = (2, 3, size, size) if size else content.program.host.inputs[0].shape
            values = np.random.default_rng(0).integers(-1000, 1000, shape) / 1024
            np.save(folder / "input.npy", values.astype(np.float32))
            files[f"{target} output"] = folder / f"{target}.npy"
            run("-c", CLI, "run", str(package), "input.npy", "-o", f"{target}.npy")
    return {name: blake3().update_mmap(file).hexdigest() for name, file in files.items()}


def missed_by_other(other: str, environment: dict[str, str], targets: list[str], top: Path) -> list[str]:
    """The stages that the other Python runs, although this one has put their results on the remote."""
    tasks = [f"{'validate' if target in SIMULATED else 'build'}:{target}" for target in targets]
    for python, folder in (sys.executable, top / "author"), (other, top / "teammate"):
        own = {"IPUBUILD_REMOTE": str(top / "remote"), "IPUBUILD_CACHE_DIR": str(folder / "store")}
        copy_project(folder)
        command = [python, "-m", "doit", *tasks]
        subprocess.run(command, cwd=folder, env=environment | own, stdout=subprocess.DEVNULL, check=True)
    rows = json.loads((folder / "build/last-run.json").read_text())["stages"]
    return [row["name"] for row in rows if row["outcome"] == "ran"]


def copy_project(folder: Path) -> None:
    shutil.copytree(ROOT / "rules", folder / "rules")
    shutil.copy(ROOT / "dodo.py", folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("targets", nargs="*", default=[*SIMULATED, "operators", "siglip"])
    options = parser.parse_args()
    found, versions, other = [], set(), str(Path(options.python).absolute())
    with tempfile.TemporaryDirectory() as temporary:
        # A copy, so that every variant runs the same compiler, whatever its Python has installed.
        shutil.copytree(ROOT / "ipubuild", Path(temporary, "code/ipubuild"))
        for threads, (name, (python, off, cpu)) in enumerate(variants(other).items(), 1):
            folder = Path(temporary, name)
            environment = os.environ | {
                "NPY_DISABLE_CPU_FEATURES": off,
                "IPUBUILD_SIM_CPU": cpu,
                "IPUBUILD_SIM_THREADS": str(threads),
                "IPUBUILD_CACHE_DIR": str(folder / "store"),
                "IPUBUILD_REMOTE": "off",
                "PYTHONPATH": str(Path(temporary, "code")),
            }
            version, paths = json.loads(subprocess.check_output([python, "-c", PROBE], env=environment))
            if set(paths) & set(off.split()):
                sys.exit(f"numpy still uses {paths}.")
            versions.add(version)
            print(f"{name}: Python {version}, numpy's paths {' '.join(paths) or 'baseline only'}", flush=True)
            print(f"  IPUBUILD_SIM_CPU={cpu} IPUBUILD_SIM_THREADS={threads}", flush=True)
            found.append(digests(python, environment, options.targets, folder))
            for what, digest in found[-1].items():
                print(
                    f"  {what:19}{digest[:16]}{'' if digest == found[0][what] else '  DIFFERS'}", flush=True
                )
            shutil.rmtree(folder)
        environment = os.environ | {"PYTHONPATH": str(Path(temporary, "code"))}
        missed = missed_by_other(other, environment, options.targets, Path(temporary))
        print(f"Stages that the other Python could not fetch: {', '.join(missed) or 'none'}")
    if len(versions) < 2:
        sys.exit("Both Pythons have the same version, so that comparison shows nothing.")
    return 0 if all(each == found[0] for each in found) and not missed else 1


if __name__ == "__main__":
    sys.exit(main())
