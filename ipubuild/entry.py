"""Joins the two halves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ipubuild.core.declare.compiler import Compiler
    from ipubuild.core.declare.target import Target


def tasks(*targets: "Target", compilers: Sequence["Compiler"] = ()) -> None:
    """Call it once, in a task creator. It adds the tasks of `targets` and of every rule in rules/."""
    from ipubuild.core.plugin.entry import add_tasks

    add_tasks(targets, compilers, _built_in)


def _built_in() -> "Compiler":
    from ipubuild.ipu.registration import compiler

    return compiler()
