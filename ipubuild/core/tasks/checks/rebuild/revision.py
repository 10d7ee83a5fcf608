"""A git revision of the project, checked out in a temporary folder and built there."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ipubuild.core.errors import BuildError, listed
from ipubuild.core.files import is_environment, read_file
from ipubuild.core.git import git_path
from ipubuild.core.store.disk import remove
from ipubuild.core.tables import read_toml
from ipubuild.core.tasks.catalog import MEASURE, NO_VERDICTS
from ipubuild.core.tasks.checks.rebuild import project_copy, repository, second_build
from ipubuild.core.tasks.checks.rebuild.project_copy import Copy
from ipubuild.core.tasks.checks.rebuild.second_build import Failed, Rows, SecondBuild
from ipubuild.core.tasks.context import Context

_PIN = re.compile(rb'\S+==\S+|"ipubuild[\w.]*:\w+"')  # A version, or an entry point.
_WORK = re.compile(r"(?m)^[ \t]*[\"']?work[\"']?[ \t]*=[ \t]*[\"'].*")
_CACHE_HINT = "\nA base is not given {}/, a tool's cache. Have a stage or a task make what it needs of that."


class NoRevision(BuildError):
    """The name stands for no commit."""


class Revision:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        try:
            self._top = git_path(context.root, "--show-toplevel")
            self.commit = repository.commit_of(self._top, name)
        except BuildError as error:
            raise NoRevision(
                f"base={name} is neither a file, a folder nor a git revision here. {error}"
            ) from None
        folders = [self._top, *repository.submodules_today(self._top)[0]]
        ignored = {path for folder in folders for path in project_copy.ignored(folder)}
        ignored -= set(second_build.generated(context))
        self._caches = set(filter(project_copy.is_cache, ignored))
        self._ignored = ignored - self._caches
        self._made = self._ignored & _with_parents(map(Path, context.project.made))
        # A fresh clone has no ignored file, and any of them may be what today's tasks made.
        self._given = (
            set(filter(_is_installed, self._ignored))
            if context.project.waits_for_tasks
            else set(self._ignored)
        )
        self._borrowed: set[Path] = set()  # Those of them that the revision lacks.
        self.second_build = SecondBuild(context, self._top, self._fill, is_base=True)

    @property
    def root(self) -> Path:
        return self.second_build.root

    def rules(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("rules/[!.]*.toml"))

    def build(self, target: str, variables: list[str], read: list[Path]) -> Rows:
        """`read` are the files that today's stages read. It gets the ignored ones that it does not make."""
        wanted = self._ignored & _with_parents(read)
        while True:
            try:
                rows = self._build(target, variables)
                if not (more := self._lacking(wanted - self._made)):
                    return rows
            except Failed as error:
                named = {
                    path for path in self._ignored if os.path.relpath(path, self._context.root) in str(error)
                }
                if not (more := self._lacking(wanted | named) or self._ignored - self._given):
                    names = [name for name in self._shown(self._caches) if f"{name}/" in str(error)]
                    hint = _CACHE_HINT.format(listed(names, 3)) if names else ""
                    raise Failed(f"{error}{hint}", error.rows) from None
            self._given |= more
            self.second_build.make()

    def judge(self, target: str, variables: list[str], figure: str | None) -> Rows:
        """Runs a built target's verdicts, or those that may give a figure. It goes on after a failure."""
        words = ["--continue", f"build:{target}", *variables]
        if figure:  # An earlier ipubuild has no verdict that gives one.
            return self._doit(target, [*words, f"{NO_VERDICTS}=1"], f"{MEASURE}={figure}", _refusal(MEASURE))
        return self._doit(target, words, f"validate:{target}", f"There is no task 'validate:{target}'")

    def borrowed(self, read: list[Path]) -> list[str]:
        """Returns the ignored files and folders that these lie in, and that it shares with today."""
        return self._shown(self._borrowed & _with_parents(read))

    def _build(self, target: str, variables: list[str]) -> Rows:
        # A revision with its own copy of an earlier ipubuild can only build the whole target.
        return self._doit(target, [f"build:{target}", *variables], f"{NO_VERDICTS}=1", _refusal(NO_VERDICTS))

    def _doit(self, target: str, words: list[str], optional: str, refusal: str) -> Rows:
        """Adds the `optional` word, unless the revision answers that with the `refusal`."""
        what, store = f"Building {target} at {self.commit[:12]}", self._context.cache.folder
        words = ["-n", str(self._context.jobs), *words]
        try:
            return self.second_build.doit([*words, optional], what, store)
        except Failed as error:
            if refusal not in str(error):
                raise
        return self.second_build.doit(words, what, store)

    def _lacking(self, paths: set[Path]) -> set[Path]:
        return {path for path in paths - self._given if not os.path.lexists(self.second_build.copy.at(path))}

    def _shown(self, paths: set[Path]) -> list[str]:
        return sorted(os.path.relpath(path, self._context.root) for path in paths)

    def _fill(self, copy: Copy, may_lend: bool) -> Path:
        context, root = self._context, copy.at(self._context.root)
        repository.Checkout(copy).write(self.commit)
        if not (dodo := root / "dodo.py").exists():
            raise BuildError(f"{self._name} has no {dodo.relative_to(copy.folder)}, so it cannot be built.")
        leaving = set(second_build.generated(context))
        if _has_other_pins(root, context.root):
            self.second_build.launcher = ["doitw"]
            leaving.add(context.root / ".venv")
            may_lend = False  # Nothing confines what it starts.
        # The revision may have a link on the way.
        given = [path for path in self._given if copy.at(path).parent.resolve().is_relative_to(copy.folder)]
        self._borrowed = {path for path in given if not copy.at(path).is_file()}
        for path in given:
            copy.take(path, copy.at(path), leaving, [path] if may_lend else ())
        project_copy.ignore(
            copy.folder, [path.relative_to(self._top) for path in copy.lent if path in self._given]
        )
        remove(root / "build")  # Git may track it, as a link to the real one.
        project_copy.set_policy(root, _policy(root, context.root))
        return root


@contextmanager
def exported(context: Context, name: str) -> Iterator[Revision]:
    revision = Revision(context, name)
    with second_build.made(revision.second_build):
        yield revision


def _refusal(variable: str) -> str:
    return f"takes no variable {variable!r}"


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    return {each for path in paths for each in (path, *path.parents)}


def _is_installed(path: Path) -> bool:
    """Says whether it is an environment, or a folder that a variable such as HF_HOME or PATH leads to."""
    return is_environment(path) or (path.is_dir() and any(str(path) in text for text in os.environ.values()))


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
