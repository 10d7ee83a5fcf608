"""A variant, or a rule with other variables, has a page of its own, which is named as a lock would be."""

from collections.abc import Mapping
from pathlib import Path

from ipubuild.core.declare.project import Project
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.catalog import VARIABLES
from ipubuild.core.tasks.checks import lock_names


def page_of(project: Project, name: str, given: Mapping[str, str]) -> tuple[Path, dict[str, str]]:
    """The target's page under the command line's variables, and those of them that it departs by."""

    def file(variables: Mapping[str, str]) -> Path:
        return project.root / "build" / f"{lock_names.stem_of(name, variables)}.report.html"

    try:
        target = project.target(name)
        variables = lock_names.departing(project, given, target)
        apart = {*project.variants, *project.rule_variables(target)}
    except BuildError:  # A broken rule cannot say which variables are its own, but an earlier page can.
        variables = {each: value for each, value in sorted(given.items()) if each not in VARIABLES}
        apart = {*(variables if file(variables).exists() else project.variants)}
        variables = {each: value for each, value in variables.items() if each in apart}
    return file({each: value for each, value in variables.items() if each in apart}), variables
