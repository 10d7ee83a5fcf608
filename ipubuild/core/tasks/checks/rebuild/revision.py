"""A git revision of the project, written out in a temporary folder and built there."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.errors import BuildError
from ipubuild.core.files import read_file
from ipubuild.core.git import git, git_path
from ipubuild.core.store.disk import remove
from ipubuild.core.tasks.catalog import NO_VERDICTS
from ipubuild.core.tasks.checks.rebuild import project_copy
from ipubuild.core.tasks.context import Context

_SUBMODULE = "160000"
_PIN = re.compile(rb'\S+==\S+|"ipubuild[\w.]*:\w+"')  # A version, or an entry point.


class Revision(NamedTuple):
    commit: str
    root: Path
    command: list[str]
    environment: dict[str, str]

    def rules(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("rules/[!.]*.toml"))

    def build(self, target: str, variables: list[str]) -> dict[str, dict[str, Any]]:
        what = f"Building {target} at {self.commit[:12]}"
        command = [*self.command, f"build:{target}", *variables]
        try:
            return project_copy.doit([*command, f"{NO_VERDICTS}=1"], self.root, self.environment, what)
        except BuildError as error:
            if f"takes no variable {NO_VERDICTS!r}" not in str(error):
                raise
        # The revision has its own copy of ipubuild, which can only build the whole target.
        return project_copy.doit(command, self.root, self.environment, what)


@contextmanager
def exported(context: Context, name: str) -> Iterator[Revision]:
    """Git is only read: the work tree, the index and the refs stay as they are."""
    try:
        top = git_path(context.root, "--show-toplevel")
        commit = git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
    except BuildError as error:
        fault = f"base={name} is neither a file, a folder nor a git revision here."
        raise BuildError(f"{fault} {error}") from None
    with project_copy.beside(top, context) as folder:
        root = folder / context.root.relative_to(top)
        _check_out(top, commit, folder)
        if not (dodo := root / "dodo.py").exists():
            raise BuildError(f"{name} has no {dodo.relative_to(folder)}, so it cannot be built.")
        # What git ignores, such as a checkpoint, would outlast a checkout too.
        ignored = git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        installs = _has_other_pins(root, context.root)
        leaving = project_copy.generated(context) + ([context.root / ".venv"] if installs else [])
        for path in filter(None, ignored.split("\0")):
            if (folder / path).parent.resolve().is_relative_to(folder):  # The revision may have a link there.
                project_copy.copy(top / path, folder / path, leaving)
        project_copy.redirect_links(top, folder)
        remove(root / "build")  # Git may track it, as a link to the real one.
        project_copy.copy_repository(top, folder)
        git(folder, "update-ref", "--no-deref", "HEAD", commit)
        git(folder, "read-tree", commit)
        # The store and the remote are shared, so today's budgets and trusted keys apply.
        policy = context.root / "cache/policy.toml"
        project_copy.set_policy(root, read_file(policy).decode("utf-8-sig") if policy.exists() else "")
        environment = project_copy.environment(context, top, folder)
        environment |= {"IPUBUILD_CACHE_DIR": str(context.cache.folder)}
        doit = ["doitw"] if installs else ["-m", "doit"]
        command = [sys.executable, *doit, "-n", str(context.jobs)]
        yield Revision(commit, root, command, environment)


def _check_out(repository: Path, commit: str, folder: Path) -> None:
    """By way of an index of its own. `git archive` would leave out what is marked export-ignore."""
    folder.mkdir(exist_ok=True)
    index = str(folder / ".ipubuild-index")
    git(repository, "read-tree", commit, GIT_INDEX_FILE=index)
    git(repository, "checkout-index", "--all", f"--prefix={folder}/", GIT_INDEX_FILE=index)
    for entry in git(repository, "ls-files", "-z", "--stage", GIT_INDEX_FILE=index).split("\0"):
        fields, _, path = entry.partition("\t")
        if fields.startswith(_SUBMODULE) and (repository / path / ".git").exists():
            _check_out(repository / path, fields.split()[1], folder / path)
    Path(index).unlink()


def _has_other_pins(old: Path, new: Path) -> bool:
    """Says whether the revision's `doitw` would install what today's does not, such as another Zig."""

    def pins(root: Path) -> set[bytes]:
        files = [file for name in ("constraints.txt", "pyproject.toml") if (file := root / name).is_file()]
        return {pin for file in files for pin in _PIN.findall(file.read_bytes())}

    return (old / "doitw").exists() and not pins(old) <= pins(new)
