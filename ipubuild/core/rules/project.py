"""Finds a project's rules, and tells the two kinds apart."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ipubuild.core.declare.target import Project, Target
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.rules import commands
from ipubuild.core.store.policy import read_toml


def load_project(root: Path, variables: Mapping[str, str], own: Iterable[Target] = ()) -> Project:
    """`own` are the targets that the project's dodo.py declares."""
    globs: list[str] = []
    files = (root / "rules").glob("[!.]*.toml")
    makers = {path.stem: partial(_target, path, root, variables, globs) for path in files}
    for target in own:
        if not isinstance(target, Target):
            raise BuildError(f"ipubuild.tasks takes Targets, not {target!r}.")
        if target.name in makers:
            raise BuildError(f"Two targets are named {target.name!r}.")
        makers[target.name] = partial(lambda made: made, target)
    project = Project(root, makers, variables)
    project.globs = globs
    return project


def _target(path: Path, root: Path, variables: Mapping[str, str], globs: list[str]) -> Target:
    entries = read_toml(path)
    settings = {"gate": entries.pop("gate", {})}
    if "stage" in entries:
        with prefixed(f"rules/{path.name}"):
            return replace(commands.target(path.stem, entries, root, variables, globs), settings=settings)
    from ipubuild.ipu.rules import model

    return replace(model.target(path.stem, entries, root, variables), settings=settings)
