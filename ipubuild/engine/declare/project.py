"""A project's targets, and what an action is given."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ipubuild.engine.declare.stage import Target
from ipubuild.errors import BuildError, suggestion

if TYPE_CHECKING:
    from ipubuild.engine.build import Engine


class Project:
    """Targets are made on first use, so a broken rule stops only what needs it."""

    def __init__(self, root: Path, makers: Mapping[str, Callable[[], Target]]) -> None:
        self.root = root
        self._makers = makers
        self._targets: dict[str, Target] = {}
        self._lock = threading.RLock()

    def names(self) -> list[str]:
        return sorted(self._makers)

    def target(self, name: str) -> Target:
        if name not in self._makers:
            raise BuildError(f"There is no target {name!r}. {suggestion(name, self._makers)}")
        with self._lock:
            if name not in self._targets:
                self._targets[name] = self._makers[name]()
            return self._targets[name]


@dataclass(frozen=True)
class Context:
    engine: "Engine"
    project: Project
    variables: Mapping[str, str]
    say: Callable[[str], None]
    target_name: str | None = None  # None for a task about the whole project.

    @property
    def root(self) -> Path:
        return self.project.root

    @property
    def target(self) -> Target:
        assert self.target_name is not None
        return self.project.target(self.target_name)
