"""Builds a copy of the project, or a revision of it, with a doit of its own.

Only what every version of ipubuild offers is used: the command line, `build/` and the store's records.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ipubuild
from ipubuild.errors import BuildError
from ipubuild.store.disk import remove
from ipubuild.workflows.context import Context

LARGE = 16 << 20  # A file above this size, such as a checkpoint, is linked and not copied.
LOG_LINES = 30
_LITTER = ("__pycache__", ".doit.db", ".mypy_cache", ".ruff_cache", ".pytest_cache")


@contextmanager
def beside(folder: Path) -> Iterator[Path]:
    """A new, empty folder from which `../x` leads where it does from `folder`."""
    top = Path(tempfile.mkdtemp(prefix="ipubuild-")).resolve()
    atexit.register(remove, top)  # Ctrl-C ends a task's thread without running its `finally`.
    try:
        for above in reversed(folder.parents):
            mirror = top / "tree" / above.relative_to(above.anchor)
            mirror.mkdir()
            for entry in above.iterdir() if os.access(above, os.R_OK) else ():
                if entry not in folder.parents and entry != top:
                    (mirror / entry.name).symlink_to(entry)
        yield Path(tempfile.mkdtemp(prefix="copy-", dir=mirror))
    finally:
        remove(top)


def generated(context: Context) -> list[Path]:
    return [context.root / "build", context.root / "cache/store", context.cache.folder]


def copy(source: Path, destination: Path, leaving: Collection[Path]) -> None:
    if source in leaving or source.name.startswith(_LITTER):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        if not os.path.lexists(destination):
            destination.symlink_to(source.readlink())
    elif source.is_dir() and os.access(source, os.R_OK | os.X_OK) and not _is_installed(source):
        destination.mkdir(exist_ok=True)
        for child in source.iterdir():
            copy(child, destination / child.name, leaving)
    elif os.path.lexists(destination):
        return
    elif source.is_file() and source.stat().st_size <= LARGE and os.access(source, os.R_OK):
        shutil.copy(source, destination)
    else:
        destination.symlink_to(source)


def set_policy(root: Path, text: str) -> None:
    """Replaces a copy's policy, and never writes through a link to the original."""
    if (root / "cache").is_symlink():
        (root / "cache").unlink()
    (root / "cache").mkdir(exist_ok=True)
    remove(root / "cache/policy.toml")
    (root / "cache/policy.toml").write_text(text, "utf-8")


def python_path(original: Path, copied: Path) -> str:
    """Code in `original` is imported from its copy. If ipubuild lies elsewhere, it is this very one."""
    package = Path(ipubuild.__file__).resolve().parent
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [Path(path).resolve() for path in listed]
    inside = [Path(path).resolve() for path in (*sys.path, str(package.parent))]
    inside = [path for path in inside if path.is_relative_to(original) and not _is_pythons(path)]
    moved = [copied / path.relative_to(original) for path in inside]
    own = copied.with_name(f"{copied.name}-code")
    own.mkdir(exist_ok=True)
    (own / "ipubuild").symlink_to(package)
    others = [path for path in paths if not path.is_relative_to(original)]
    return os.pathsep.join(map(str, dict.fromkeys([*moved, own, *others])))


def doit(
    command: Sequence[str], root: Path, environment: Mapping[str, str], what: str, umask: int = -1
) -> dict[str, dict[str, Any]]:
    """Runs a build, and returns its stages' rows by name. `what` names the build in an error."""
    report = root / "build/last-run.json"
    report.unlink(missing_ok=True)
    done = subprocess.run(
        command,
        cwd=root,
        env={name: value for name, value in environment.items() if not name.startswith("DOIT_")}
        | {"PWD": str(root)},
        umask=umask,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode or not report.exists():
        lines = done.stdout.decode(errors="replace").splitlines()
        lines = [line for line in lines if not line.startswith(("run   ", "done  "))]
        ending = "failed" if done.returncode else "exited with status 0, and built nothing"
        raise BuildError("\n".join([f"{what} {ending}.", *lines[-LOG_LINES:]]))
    return {row["name"]: row for row in json.loads(report.read_bytes())["stages"]}


def _is_pythons(path: Path) -> bool:
    """An interpreter or a virtual environment may lie inside the project."""
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return any(path.is_relative_to(Path(home).resolve()) for home in homes)


def _is_installed(folder: Path) -> bool:
    return folder.name == ".git" or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
