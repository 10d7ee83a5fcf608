"""A git revision of the project, checked out in a temporary folder and built there."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ipubuild.core.errors import BuildError, listed
from ipubuild.core.files import read_file
from ipubuild.core.git import git_path
from ipubuild.core.store.disk import remove
from ipubuild.core.tables import read_toml
from ipubuild.core.tasks.catalog import NO_VERDICTS
from ipubuild.core.tasks.checks.rebuild import project_copy, repository, second_build
from ipubuild.core.tasks.checks.rebuild.project_copy import Copy
from ipubuild.core.tasks.checks.rebuild.second_build import Rows, SecondBuild
from ipubuild.core.tasks.context import Context

_PIN = re.compile(rb'\S+==\S+|"ipubuild[\w.]*:\w+"')  # A version, or an entry point.
_WORK = re.compile(r"(?m)^[ \t]*[\"']?work[\"']?[ \t]*=[ \t]*[\"'].*")
_CACHE_HINT = "\nA base is not given {}/, a tool's cache. Have a stage or a task make what it needs of that."


class Revision:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        try:
            self._top = git_path(context.root, "--show-toplevel")
            self.commit = repository.commit_of(self._top, name)
        except BuildError as error:
            raise BuildError(
                f"base={name} is neither a file, a folder nor a git revision here. {error}"
            ) from None
        # What git ignores, such as a checkpoint, would outlast a checkout. A tool's cache is today's work.
        ignored = [
            path for path in project_copy.ignored(self._top) if path not in second_build.generated(context)
        ]
        self._caches = [path for path in ignored if project_copy.is_cache(path)]
        self._ignored = [
            path for path in ignored if path not in self._caches and str(path) not in context.project.made
        ]
        self.second_build = SecondBuild(context, self._top, self._fill, is_base=True)

    @property
    def root(self) -> Path:
        return self.second_build.root

    def rules(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("rules/[!.]*.toml"))

    def build(self, target: str, variables: list[str]) -> Rows:
        what, store = f"Building {target} at {self.commit[:12]}", self._context.cache.folder
        words = ["-n", str(self._context.jobs), f"build:{target}", *variables]
        try:
            return self.second_build.doit([*words, f"{NO_VERDICTS}=1"], what, store)
        except BuildError as error:
            if f"takes no variable {NO_VERDICTS!r}" not in str(error):
                names = [name for name in self._shown(self._caches) if f"{name}/" in str(error)]
                hint = _CACHE_HINT.format(listed(names, 3)) if names else ""
                raise BuildError(f"{error}{hint}") from None
        # The revision has its own copy of ipubuild, which can only build the whole target.
        return self.second_build.doit(words, what, store)

    def borrowed(self, paths: list[Path]) -> list[str]:
        """Returns the ignored files and folders that these lie in, which it shares with today."""
        reached = {each for path in paths for each in (path, *path.parents)}
        return self._shown([path for path in self._ignored if path in reached])

    def _shown(self, paths: list[Path]) -> list[str]:
        return [
            str(path.relative_to(self._context.root))
            for path in paths
            if path.is_relative_to(self._context.root)
        ]

    def _fill(self, copy: Copy, may_lend: bool) -> Path:
        context, root = self._context, copy.at(self._context.root)
        repository.Checkout(copy).write(self.commit)
        if not (dodo := root / "dodo.py").exists():
            raise BuildError(f"{self._name} has no {dodo.relative_to(copy.folder)}, so it cannot be built.")
        leaving = {*second_build.generated(context), *map(Path, context.project.made)}
        if _has_other_pins(root, context.root):
            self.second_build.launcher = ["doitw"]
            leaving.add(context.root / ".venv")
        for path in self._ignored:
            if (
                copy.at(path).parent.resolve().is_relative_to(copy.folder)
            ):  # The revision may have a link there.
                copy.take(path, copy.at(path), leaving, [path] if may_lend else ())
        project_copy.ignore(
            copy.folder, [path.relative_to(self._top) for path in copy.lent if path in self._ignored]
        )
        remove(root / "build")  # Git may track it, as a link to the real one.
        project_copy.set_policy(root, _policy(root, context.root))
        return root


@contextmanager
def exported(context: Context, name: str) -> Iterator[Revision]:
    revision = Revision(context, name)
    with second_build.made(revision.second_build):
        yield revision


def _policy(old: Path, new: Path) -> str:
    """The caches are shared, so today's budgets and trusted keys apply. But `work` can reach an output."""
    file, work = new / "cache/policy.toml", None
    with suppress(BuildError, OSError):
        work = read_toml(old / "cache/policy.toml").get("work")
    today = _WORK.sub("", read_file(file).decode("utf-8-sig")) if file.exists() else ""
    return (f"work = {json.dumps(work, ensure_ascii=False)}\n" if work else "") + today


def _has_other_pins(old: Path, new: Path) -> bool:
    """Says whether the revision's `doitw` would install what today's does not, such as another Zig."""

    def pins(root: Path) -> set[bytes]:
        files = [file for name in ("constraints.txt", "pyproject.toml") if (file := root / name).is_file()]
        return {pin for file in files for pin in _PIN.findall(file.read_bytes())}

    return (old / "doitw").exists() and not pins(old) <= pins(new)
