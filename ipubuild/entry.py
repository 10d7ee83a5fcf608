"""Joins the two halves."""

from collections.abc import Sequence

from ipubuild.core.declare.compiler import Compiler
from ipubuild.core.declare.target import Target
from ipubuild.ipu.registration import compiler


def tasks(*targets: Target, compilers: Sequence[Compiler] = ()) -> None:
    """Call it once, in a task creator. It adds the tasks of `targets` and of every rule in rules/."""
    from ipubuild.core.plugin.entry import add_tasks

    add_tasks(targets, [*compilers, compiler()])
