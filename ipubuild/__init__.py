"""Compiles neural networks for the Graphcore IPU21 as an incremental doit build.

The names below and `ipubuild.graph` are the public API: see docs/stages.md. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Keys follow these imports too, so a stage depends only on the names that it uses.
if TYPE_CHECKING:
    from ipubuild.core.declare.command import command as command
    from ipubuild.core.declare.compiler import Chart as Chart
    from ipubuild.core.declare.compiler import Compiler as Compiler
    from ipubuild.core.declare.inputs import Built as Built
    from ipubuild.core.declare.inputs import File as File
    from ipubuild.core.declare.inputs import Files as Files
    from ipubuild.core.declare.inputs import Tool as Tool
    from ipubuild.core.declare.inputs import Unkeyed as Unkeyed
    from ipubuild.core.declare.results import Memo as Memo
    from ipubuild.core.declare.results import Verdict as Verdict
    from ipubuild.core.declare.results import figure as figure
    from ipubuild.core.declare.results import note as note
    from ipubuild.core.declare.results import progress as progress
    from ipubuild.core.declare.stage import Family as Family
    from ipubuild.core.declare.stage import Stage as Stage
    from ipubuild.core.declare.target import Action as Action
    from ipubuild.core.declare.target import Target as Target
    from ipubuild.core.errors import BuildError as BuildError
    from ipubuild.core.plugin.entry import doit_config as doit_config
    from ipubuild.entry import tasks as tasks
    from ipubuild.ipu.tasks.load import load as load
else:
    _EXPORTS = {
        "core.declare.command": ("command",),
        "core.declare.compiler": ("Chart", "Compiler"),
        "core.declare.inputs": ("Built", "File", "Files", "Tool", "Unkeyed"),
        "core.declare.results": ("Memo", "Verdict", "figure", "note", "progress"),
        "core.declare.stage": ("Family", "Stage"),
        "core.declare.target": ("Action", "Target"),
        "core.errors": ("BuildError",),
        "core.plugin.entry": ("doit_config",),
        "entry": ("tasks",),
        "ipu.tasks.load": ("load",),
    }
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"ipubuild.{module}"), name)
        raise AttributeError(f"module 'ipubuild' has no attribute {name!r}")
