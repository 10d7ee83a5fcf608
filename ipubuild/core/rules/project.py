"""Finds a project's rules, and has each read by the compiler whose kind it is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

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
    globs: list[str] = []
    files = (root / "rules").glob("[!.]*.toml")
    makers = {path.stem: partial(_target, path, root, variables, globs, compilers) for path in files}
    for target in own:
        if not isinstance(target, Target):
            raise BuildError(f"ipubuild.tasks takes Targets, not {target!r}.")
        if target.name in makers:
            raise BuildError(f"Two targets are named {target.name!r}.")
        makers[target.name] = partial(lambda made: made, target)
    if strangers := [each for each in compilers if not isinstance(each, Compiler)]:
        raise BuildError(f"ipubuild.tasks takes instances of Compiler as compilers, not {strangers[0]!r}.")
    project = Project(root, makers, variables, compilers)
    project.globs = globs
    return project


def _target(
    path: Path, root: Path, variables: Mapping[str, str], globs: list[str], compilers: Sequence[Compiler]
) -> Target:
    entries = read_toml(path)
    settings = {"gate": entries.pop("gate", {})}
    if "stage" in entries:
        with prefixed(f"rules/{path.name}"):
            return replace(commands.target(path.stem, entries, root, variables, globs), settings=settings)
    for compiler in compilers:
        if target := compiler.target(path.stem, entries, root, variables):
            if not isinstance(target, Target) or target.name != path.stem:
                raise BuildError(f"{type(compiler).__name__}.target must return a Target named {path.stem}.")
            return replace(target, settings=settings)
    raise BuildError(f"rules/{path.name} has no [stage.NAME] tables, and no compiler knows its kind.")
