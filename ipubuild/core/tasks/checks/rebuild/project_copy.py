"""Builds a copy of the project, or a revision of it, with a doit of its own.

Only what every version of ipubuild offers is used: the command line, `build/` and the store's records.
"""

import atexit
import json
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_environment
from ipubuild.core.git import git, git_path, without_git
from ipubuild.core.processes.programs import Programs
from ipubuild.core.store.disk import remove, unique_name
from ipubuild.core.tasks.context import Context

LOG_LINES = 30
_LITTER = ("__pycache__", ".doit.db", ".mypy_cache", ".ruff_cache", ".pytest_cache")


@contextmanager
def beside(folder: Path, context: Context) -> Iterator[Path]:
    """A new, empty folder from which `../x` leads where it does from `folder`."""
    top = context.cache.store.outside_folder() / unique_name()
    try:
        for above in reversed(folder.parents):
            mirror = top / above.relative_to(above.anchor)
            mirror.mkdir()
            for entry in above.iterdir() if os.access(above, os.R_OK) else ():
                if entry not in folder.parents and entry != context.cache.store.lease.outside:
                    (mirror / entry.name).symlink_to(entry)
        yield Path(tempfile.mkdtemp(prefix="copy-", dir=mirror))
    finally:
        remove(top)


def environment(context: Context, original: Path, copied: Path) -> dict[str, str]:
    """For a build in a copy. Its temporary files go with this build's."""
    kept = {name: value for name, value in without_git().items() if not name.startswith("DOIT_")}
    return kept | {
        "PYTHONPATH": _python_path(original, copied),
        "TMPDIR": str(context.cache.store.lease.outside),
    }


def generated(context: Context) -> list[Path]:
    return [context.root / "build", context.root / "cache/store", context.cache.folder]


def copy(source: Path, destination: Path, leaving: Collection[Path]) -> None:
    """However large a file is, it is copied: a task could write through a link. What is there stays."""
    pending = [(source, destination)]
    with prefixed("Cannot copy the project", OSError):
        destination.parent.mkdir(parents=True, exist_ok=True)
        while pending:
            source, destination = pending.pop()
            is_folder = source.is_dir() and not source.is_symlink()
            if source in leaving or source.name.startswith(_LITTER) or destination.is_symlink():
                continue
            if destination.exists() and not (is_folder and destination.is_dir()):
                continue
            if source.is_symlink():
                destination.symlink_to(source.readlink())
            elif not os.access(source, os.R_OK | os.X_OK if is_folder else os.R_OK):
                continue
            elif _is_shared(source) and not destination.exists():
                destination.symlink_to(source)
            elif is_folder:
                destination.mkdir(exist_ok=True)
                pending += [(child, destination / child.name) for child in source.iterdir()]
            elif source.is_file():
                shutil.copy(source, destination)


def copy_repository(original: Path, copied: Path) -> None:
    """Gives the copy of a work tree a repository of its own, in place of a `.git` that names the real one."""
    own, common = (git_path(original, option) for option in ("--git-dir", "--git-common-dir"))
    leaving = ("commondir", "gitdir", "worktrees", "config", "config.worktree", "index.lock", "HEAD.lock")
    remove(copied / ".git")
    for folder in dict.fromkeys([own, common]):  # A linked work tree has its own HEAD and index.
        copy(folder, copied / ".git", [folder / name for name in leaving])
    config = shutil.copyfile(common / "config", copied / ".git/config")
    for name, value in ("core.bare", "false"), ("core.worktree", str(copied)):
        git(original, "config", "--file", str(config), name, value)


def redirect_links(original: Path, copied: Path) -> None:
    """Links in and around a copy that lead into the original now lead into the copy."""
    folders = [copied]
    around = [entry for above in copied.parents[: len(original.parents)] for entry in above.iterdir()]
    for folder in folders:
        around += (children := list(folder.iterdir()))
        folders += [child for child in children if not child.is_symlink() and child.is_dir()]
    for link in filter(Path.is_symlink, around):
        if (target := Path(os.path.realpath(link))).is_relative_to(original) and not _is_shared(target):
            link.unlink()
            link.symlink_to(copied / target.relative_to(original))


def set_policy(root: Path, text: str) -> None:
    """Replaces a copy's policy, and never writes through a link to the original."""
    if (root / "cache").is_symlink():
        (root / "cache").unlink()
    (root / "cache").mkdir(exist_ok=True)
    remove(root / "cache/policy.toml")
    (root / "cache/policy.toml").write_text(text, "utf-8")


def _python_path(original: Path, copied: Path) -> str:
    """Code in `original` is imported from its copy. If ipubuild lies elsewhere, it is this very one."""
    package = Path(__file__).resolve().parents[4]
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
    command: Sequence[str], root: Path, environment: Mapping[str, str], what: str, umask: int | None = None
) -> dict[str, dict[str, Any]]:
    """Runs a build, and returns its stages' rows by name. `what` names the build in an error."""
    report, log = root / "build/last-run.json", root / "build/.log"
    report.unlink(missing_ok=True)
    report.parent.mkdir(exist_ok=True)
    log.write_bytes(b"")
    with closing(Programs()) as programs, prefixed(f"Cannot start {command[0]}", OSError):
        atexit.register(programs.close)  # Ctrl-C ends a task's thread without running its `finally`.
        ended = programs.run(command, root, {**environment, "PWD": str(root)}, log, umask)
    code = ended.code if ended else -1
    if code or not report.exists():
        lines = log.read_bytes().decode(errors="replace").splitlines()
        lines = [line for line in lines if not line.startswith(("run   ", "done  "))]
        ending = "failed" if code else "exited with status 0, and built nothing"
        raise BuildError("\n".join([f"{what} {ending}.", *lines[-LOG_LINES:]]))
    return {row["name"]: row for row in json.loads(report.read_bytes())["stages"]}


def _is_pythons(path: Path) -> bool:
    """An interpreter or a virtual environment may lie inside the project."""
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return any(path.is_relative_to(Path(home).resolve()) for home in homes)


def _is_shared(folder: Path) -> bool:
    """An installed environment works only where it is, and git's objects never change."""
    is_objects = folder.name == "objects" and any(part.endswith(".git") for part in folder.parts)
    return is_objects or is_environment(folder)
