"""Finds a project's rules, and has each read by the compiler whose kind it is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare.compiler import Compiler
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.rules import commands
from ipubuild.core.tables import read_toml


def load_project(
    root: Path, variables: Mapping[str, str], own: Iterable[Target] = (), compilers: Sequence[Compiler] = ()
) -> Project:
    """`own` are the targets that the project's dodo.py declares."""
    makers: dict[str, Callable[[], Target]] = {}
    project = Project(root, makers, variables, _checked(compilers))
    rules = [root / "rules" / name for name in observed.names(root / "rules", "[!.]*.toml")]
    makers |= {path.stem: partial(_target, path, project) for path in rules}
    for target in own:
        if not isinstance(target, Target):
            raise BuildError(f"ipubuild.tasks takes Targets, not {target!r}.")
        if target.name in makers:
            raise BuildError(f"Two targets are named {target.name!r}.")
        makers[target.name] = partial(lambda made: made, target)
    return project


def _checked(compilers: Sequence[Compiler]) -> Sequence[Compiler]:
    if strangers := [each for each in compilers if not isinstance(each, Compiler)]:
        raise BuildError(f"ipubuild.tasks takes instances of Compiler as compilers, not {strangers[0]!r}.")
    return compilers


def _target(path: Path, project: Project) -> Target:
    entries = read_toml(path)
    settings = {name: entries.pop(name, {}) for name in ("gate", "figures")}
    if "stage" in entries:
        with prefixed(f"rules/{path.name}"):
            return replace(commands.target(path.stem, entries, project), settings=settings)
    for compiler in project.compilers:
        if not type(compiler).__module__.startswith("ipubuild."):
            observed.give_up()  # It may look at anything.
        if target := compiler.target(path.stem, entries, project.root, project.variables):
            if not isinstance(target, Target) or target.name != path.stem:
                raise BuildError(f"{type(compiler).__name__}.target must return a Target named {path.stem}.")
            return replace(target, settings=settings)
    raise BuildError(f"rules/{path.name} has no [stage.NAME] tables, and no compiler knows its kind.")
