"""A target's figures: those of its own stages, and those that a compiler reads from its delivered files."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.changes import BySource
from ipubuild.core.declare.compiler import Compiler, returned
from ipubuild.core.declare.stage import Family, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.engine.policy import PULL, REPORT
from ipubuild.core.events import Done
from ipubuild.core.output import printable
from ipubuild.core.tasks.checks.products import Products, without_verdicts
from ipubuild.core.tasks.context import Context

Read = Callable[[str, Callable[[Path], dict[str, int]]], dict[str, int]]


class Measured(NamedTuple):
    figures: BySource  # A failed verdict's are among them.
    failed: list[Done]  # The verdicts that should give figures, and failed.
    missing: list[Stage]  # The stages that should, and have no result.


def givers(context: Context, target: Target, undeclared: bool) -> list[Stage]:
    """Returns the stages that declare figures. Any verdict that is a function may give `undeclared` ones."""
    visits = context.engine.graph(target.judged, across_targets=False)
    stages = [visit.node for visit in visits if isinstance(visit.node, Stage)]
    return [
        stage
        for stage in stages
        if stage.figures or (undeclared and stage.is_verdict and stage.is_users_function)
    ]


def measure(context: Context, target: Target, undeclared: bool) -> None:
    """Runs the verdicts that give figures, unless they have results."""
    visits = context.engine.graph(target.judged, across_targets=False)
    context.engine.settle([visit.node for visit in visits if isinstance(visit.node, Family)], REPORT)
    context.engine.settle(givers(context, target, undeclared))


def look_up(context: Context, products: Products, undeclared: bool = True) -> Measured:
    """Returns the figures that are known. It runs nothing."""
    target = products.target
    context.engine.settle(stages := givers(context, target, undeclared), PULL)
    results = context.engine.results()
    figures = of_files(products.compilers, products.files, products.read)
    for visit in context.engine.graph([without_verdicts(target.outputs), stages], across_targets=False):
        if isinstance(visit.node, Stage) and (done := results.get(visit.node)) and done.record.figures:
            figures.setdefault(source_of(done.stage.name, target.name), {}).update(done.record.figures)
    failed = [
        results[stage] for stage in stages if stage in results and results[stage].record.passed is False
    ]
    return Measured(figures, failed, [stage for stage in stages if stage.figures and stage not in results])


def source_of(stage: str, target: str) -> str:
    """A lock leaves the target's name off its own stages."""
    return printable(stage.removeprefix(f"{target}/"))


def of_files(compilers: Sequence[Compiler], names: Collection[str], read: Read) -> BySource:
    """`read` is asked only for the files that a compiler may read, as it may fetch them."""
    found: BySource = {}
    for compiler in compilers:
        for name in names:
            if name.endswith(compiler.suffix) and (figures := read(name, compiler.figures)):
                found[printable(name)] = returned(figures, dict[str, int], compiler, "figures")
    return found
