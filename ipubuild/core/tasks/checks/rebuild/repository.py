"""Gives a copy repositories of its own, and checks a revision out in them as a fresh clone would."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ipubuild.core.errors import BuildError
from ipubuild.core.git import git, git_path, is_shallow
from ipubuild.core.store.disk import remove
from ipubuild.core.tasks.checks.rebuild.project_copy import Copy

_SUBMODULE = "160000"
_OF_THE_WORK_TREE = (
    "commondir",
    "gitdir",
    "worktrees",
    "config",
    "config.worktree",
    "index.lock",
    "HEAD.lock",
)
# These change what a checkout writes, and no clone inherits them.
_LOCAL_FILES = ("index", "info/attributes", "info/sparse-checkout", "modules")
_LOCAL_SETTINGS = ("autocrlf", "eol", "attributesFile", "sparseCheckout", "checkRoundtripEncoding")


def commit_of(top: Path, name: str) -> str:
    try:
        return git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except BuildError as error:
        if not is_shallow(top):
            raise
        raise BuildError(
            f"{error}\nThis clone is shallow. Fetch its history with `git fetch --unshallow`, or one "
            "commit with `git fetch --depth=1 origin COMMIT`. On GitHub, check out with `fetch-depth: 0`."
        ) from None


def copy_repository(copy: Copy, gitdirs: list[Path], folder: Path, leaving: tuple[str, ...] = ()) -> None:
    """A linked work tree has two `gitdirs`: its own HEAD and index, and then all the rest."""
    remove(folder / ".git")
    for gitdir in gitdirs:
        copy.take(gitdir, folder / ".git", [gitdir / name for name in (*_OF_THE_WORK_TREE, *leaving)])
    shutil.copyfile(gitdirs[-1] / "config", folder / ".git/config")
    _configure(folder, "core.bare", "false")
    with suppress(BuildError):  # It is not set.
        _configure(folder, "--unset-all", "core.worktree")


def gitdirs_of(top: Path) -> list[Path]:
    return list(dict.fromkeys(git_path(top, option) for option in ("--git-dir", "--git-common-dir")))


class Checkout:
    """Writes a commit, with its submodules, into a copy. The real repositories are only read."""

    def __init__(self, copy: Copy) -> None:
        self._copy, self._gitdirs = copy, gitdirs_of(copy.original)
        self._today = submodules_today(copy.original)

    def write(self, commit: str) -> None:
        self._write(self._gitdirs, commit, self._copy.folder)

    def _write(self, gitdirs: list[Path], commit: str, folder: Path) -> None:
        copy_repository(self._copy, gitdirs, folder, _LOCAL_FILES)
        for name in _LOCAL_SETTINGS:
            with suppress(BuildError):
                _configure(folder, "--unset-all", f"core.{name}")
        git(folder, "-c", f"core.hooksPath={os.devnull}", "update-ref", "--no-deref", "HEAD", commit)
        options = ["-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=", "--no-replace-objects"]
        git(folder, *options, "read-tree", "--reset", "-u", "--no-recurse-submodules", commit)
        for path, inner in _submodules(folder):
            if gitdir := self._find(folder, path, inner):
                self._write([gitdir], inner, folder / path)

    def _find(self, parent: Path, path: str, commit: str) -> Path | None:
        """Returns a repository that has a submodule's commit, wherever the submodule has moved since."""
        place = self._copy.original / (parent / path).relative_to(self._copy.folder)
        name, url = _declared(parent, path)
        present, absent = self._today

        def is_namesake(gitdir: Path) -> bool:
            return gitdir == present.get(place) or str(gitdir).endswith(f"/modules/{name}")

        stored = [each for gitdir in self._gitdirs for each in _modules(gitdir / "modules")]
        known = sorted(dict.fromkeys([*present.values(), *stored]), key=is_namesake, reverse=True)
        for gitdir in known:
            with suppress(BuildError):  # The work tree that its settings name may have gone.
                git(parent, f"--git-dir={gitdir}", "--work-tree=.", "cat-file", "-e", f"{commit}^{{commit}}")
                return gitdir
        if place in absent or commit in absent.values():  # The work tree is built without it too.
            return None
        if place in present:
            remedy = ["-C", str(place), "fetch", "origin", commit]
        elif known and is_namesake(known[0]):
            remedy = [f"--git-dir={known[0]}", "--work-tree=.", "fetch", "origin", commit]
        else:
            remedy = ["clone", "--bare", url, str(self._gitdirs[0] / "modules" / name)]
        raise BuildError(
            f"The base has the submodule {place.relative_to(self._copy.original)} at {commit[:12]}, "
            f"which this clone lacks. Fetch it: git {shlex.join(remedy)}"
        )


def submodules_today(top: Path) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Returns the repository of each submodule that is checked out, and the commits of the rest."""
    present, absent, folders = {}, {}, [top]
    for folder in folders:
        for path, commit in _submodules(folder):
            if (folder / path / ".git").exists():
                present[folder / path] = git_path(folder / path, "--git-common-dir")
                folders.append(folder / path)
            else:
                absent[folder / path] = commit
    return present, absent


def _configure(folder: Path, *words: str) -> None:
    git(folder.parent, "config", "--file", str(folder / ".git/config"), *words, GIT_DIR=os.devnull)


def _submodules(folder: Path) -> Iterator[tuple[str, str]]:
    for entry in git(folder, "ls-files", "-z", "--stage").split("\0"):
        fields, _, path = entry.partition("\t")
        if fields.startswith(_SUBMODULE):
            yield path, fields.split()[1]


def _declared(folder: Path, path: str) -> tuple[str, str]:
    """Returns a submodule's name and URL."""
    settings: dict[str, str] = {}
    with suppress(BuildError):
        entries = git(folder, "config", "-z", "--file", ".gitmodules", "--list").split("\0")
        settings = {name: value for name, _, value in (entry.partition("\n") for entry in entries)}
    section = next(
        (name[:-5] for name, value in settings.items() if name.endswith(".path") and value == path), ""
    )
    return section.removeprefix("submodule.") or path, settings.get(f"{section}.url", "URL")


def _modules(folder: Path) -> Iterator[Path]:
    """Gives the repositories that git keeps for submodules, even for those that have been removed."""
    if (folder / "HEAD").is_file():
        yield folder
        folder /= "modules"
    for child in filter(Path.is_dir, sorted(folder.glob("*"))):
        yield from _modules(child)
