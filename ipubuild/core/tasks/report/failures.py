"""What stopped a build: stages with their output, and other tasks of the same command."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ipubuild.core.errors import Infeasible
from ipubuild.core.tasks.context import Context
from ipubuild.core.tasks.report.survey import Survey
from ipubuild.core.tasks.report.verdicts import Check


class Failure(NamedTuple):
    name: str
    text: str
    chart: str = ""  # HTML from a compiler.


def find(
    context: Context, survey: Survey, checks: Sequence[Check], tasks: Mapping[str, str]
) -> list[Failure]:
    """`tasks` has the message of each task that failed. Those that the page has already are left out."""
    found = []
    for node, error in survey.failures.items():
        facts = error.__cause__.facts if isinstance(error.__cause__, Infeasible) else None
        chart = "".join(compiler.chart_failure(facts) for compiler in context.project.compilers if facts)
        found.append(Failure(node.name, str(error).removeprefix(f"{node.name}: "), chart))
    failed = [check.name for check in checks if check.result == "failed"]
    shown = [*failed, *(failure.name for failure in found)]
    for name, message in tasks.items():
        if name not in shown and not any(f"{each}: " in message.partition("\n")[0] for each in shown):
            found.append(Failure(name, message))
    return found
