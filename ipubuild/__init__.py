"""Compiles neural networks for the Graphcore IPU21 as an incremental doit build.

The names below and `ipubuild.graph` are the public API: see docs/stages.md. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Keys follow these imports too, so a stage depends only on the names that it uses.
if TYPE_CHECKING:
    from ipubuild.engine.declare.command import command as command
    from ipubuild.engine.declare.inputs import Built as Built
    from ipubuild.engine.declare.inputs import File as File
    from ipubuild.engine.declare.inputs import Files as Files
    from ipubuild.engine.declare.inputs import Tool as Tool
    from ipubuild.engine.declare.inputs import Unkeyed as Unkeyed
    from ipubuild.engine.declare.results import Memo as Memo
    from ipubuild.engine.declare.results import Verdict as Verdict
    from ipubuild.engine.declare.results import note as note
    from ipubuild.engine.declare.results import progress as progress
    from ipubuild.engine.declare.stage import Family as Family
    from ipubuild.engine.declare.stage import Stage as Stage
    from ipubuild.engine.declare.target import Target as Target
    from ipubuild.errors import BuildError as BuildError
    from ipubuild.plugin.entry import doit_config as doit_config
    from ipubuild.plugin.entry import tasks as tasks
    from ipubuild.workflows.loaded import load as load
else:
    _EXPORTS = {
        "engine.declare.command": ("command",),
        "engine.declare.inputs": ("Built", "File", "Files", "Tool", "Unkeyed"),
        "engine.declare.results": ("Memo", "Verdict", "note", "progress"),
        "engine.declare.stage": ("Family", "Stage"),
        "engine.declare.target": ("Target",),
        "errors": ("BuildError",),
        "plugin.entry": ("doit_config", "tasks"),
        "workflows.loaded": ("load",),
    }
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"ipubuild.{module}"), name)
        raise AttributeError(f"module 'ipubuild' has no attribute {name!r}")
