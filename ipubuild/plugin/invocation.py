"""The doit command that is running.

doit tells a dodo.py nothing of `-a`, `-n`, `forget` or the tasks asked for, and a loader plugin, which is
told, would need a second file in every project. So they are read from the stack, and doit is pinned.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from doit import doit_cmd
from doit.cmd_base import DoitCmdBase


@dataclass(frozen=True)
class Invocation:
    command: Any
    options: Mapping[str, Any]
    arguments: list[str]
    variables: Mapping[str, str]

    @staticmethod
    def current() -> "Invocation | None":
        frame = inspect.currentframe()
        while frame and frame.f_code is not DoitCmdBase.execute.__code__:
            frame = frame.f_back
        if frame is None:  # Such as for `doit tabcompletion`.
            return None
        known = frame.f_locals
        return Invocation(known["self"], known["params"], known["args"], doit_cmd._CMDLINE_VARS or {})

    @property
    def runs(self) -> bool:
        """False for `list`, `info`, `clean` and `forget`, which must start no stage."""
        return bool(self.command.execute_tasks)
