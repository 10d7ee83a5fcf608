"""Each set of a target's variables has a lock of its own: `rules/T.lock`, or `rules/T@level=0.lock`."""

import re
import shlex
from collections.abc import Mapping

from ipubuild.core.declare.project import Project
from ipubuild.core.declare.target import Target
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.records import canonical
from ipubuild.core.tasks.context import Context

LONGEST = 80


def chosen(context: Context, target: Target) -> dict[str, str]:
    return departing(context.project, context.variables, target)


def departing(project: Project, given: Mapping[str, str], target: Target) -> dict[str, str]:
    """The variables that depart from their defaults, in the target or in one that it is built on."""
    found = {}
    for each in project.reached(target) if given else ():
        for name in each.variables:
            if (value := given.get(name)) not in (None, each.defaults.get(name)):
                found[name] = str(value)
    return dict(sorted(found.items()))


def variants(context: Context, target: Target) -> list[str]:
    """Those of them that try something in place of what `rules/` gives, and so have no lock."""
    declared = context.project.rule_variables(target)
    return [
        name for name in chosen(context, target) if name in context.project.variants and name not in declared
    ]


def path_of(target: str, variables: Mapping[str, str]) -> str:
    return f"rules/{stem_of(target, variables)}.lock"


def stem_of(target: str, variables: Mapping[str, str]) -> str:
    """Some file systems ignore case. So unless the values are plain, a digest keeps their names apart."""
    if not variables:
        return target
    text = ",".join(f"{name}={value}" for name, value in variables.items())
    if len(text) > LONGEST or re.search(r"[^a-z0-9_.+-]", "".join([*variables, *variables.values()])):
        text = f"{re.sub(r'[^A-Za-z0-9_.+=,-]', '_', text)[:LONGEST]}@{digest_of(canonical(variables))[:12]}"
    return f"{target}@{text}"


def target_of(stem: str) -> str:
    """No target has `=` in its name."""
    return re.sub(r"@[^@=]*=.*", "", stem)


def words(variables: Mapping[str, str]) -> str:
    """To follow a task's name in a shell."""
    return "".join(f" {shlex.quote(f'{name}={value}')}" for name, value in variables.items())
