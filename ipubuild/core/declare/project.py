"""A project: its targets, and the compilers that it uses."""

import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipubuild.core.declare.compiler import Compiler
from ipubuild.core.declare.stage import Node, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.declare.walk import walk
from ipubuild.core.errors import BuildError, suggestion


class Project:
    """Targets are made on first use, so a broken rule stops only what needs it."""

    def __init__(
        self,
        root: Path,
        makers: Mapping[str, Callable[[], Target]],
        variables: Mapping[str, str] | None = None,
        compilers: Sequence[Compiler] = (),
    ) -> None:
        self.root, self.compilers = root, compilers
        self.variants = [name for compiler in compilers for name in compiler.variants]
        self.variables = variables or {}  # The command line's.
        self.globs: list[str] = []  # The patterns that the makers have looked for, even in vain.
        self.made: dict[str, str] = {}  # For each target of an ordinary task, by absolute path: that task.
        self.waits_for_tasks = False  # Whether a stage of the targets in use waits for an ordinary task.
        self.has_run_tasks = False  # Whether one that is no stage has run since the rules were read.
        self._makers = makers
        self._targets: dict[str, Target] = {}
        self._nodes: dict[str, dict[str, Node]] = {}  # For each target, by name.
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

    def in_use(self) -> list[str]:
        """The names of the targets that have been asked for."""
        return list(self._targets)

    def targets(self, on_error: Callable[[str], None] = lambda _: None) -> list[Target]:
        """All but those whose rules are broken."""
        found = []
        for name in self.names():
            try:
                (target := self.target(name)).nodes()
                found.append(target)
            except BuildError as error:
                on_error(f"Skipped {name}: {error}")
        return found

    def stage_named(self, name: str) -> Stage | None:
        """Returns None for a family's member. Most stages have their target's name in front."""
        for target in sorted(self._makers, key=lambda target: not name.startswith(f"{target}/")):
            with self._lock, suppress(BuildError):
                if target not in self._nodes:
                    self._nodes[target] = {node.name: node for node in self.target(target).nodes()}
                if isinstance(node := self._nodes[target].get(name), Stage):
                    return node
        return None

    def reached(self, target: Target) -> list[Target]:
        """A target, and those that it is built on, directly or not."""
        names: dict[str, None] = {}

        def outputs_of(name: str) -> Any:
            names[name] = None
            return self.outputs(name)

        list(walk([target.outputs, target.nodes()], outputs_of))
        return [target, *map(self.target, names)]

    def rule_variables(self, target: Target) -> set[str]:
        """Those in the `[variables]` of any target that it reaches."""
        return {name for each in self.reached(target) for name in each.defaults}

    def how_to_debug(self, stage: Stage) -> str:
        """A line for the message of its failure, if it is a target's."""
        for name in sorted(self.names(), key=lambda name: not stage.name.startswith(f"{name}/")):
            with suppress(BuildError):
                target = self.target(name)
                if stage.name.startswith(f"{name}/") or any(
                    f"{stage.name}/".startswith(f"{node.name}/") for node in target.nodes()
                ):
                    taken = {variable for each in self.reached(target) for variable in each.variables}
                    words = [f"{each}={value}" for each, value in self.variables.items() if each in taken]
                    words = [f"debug:{name}", f"stage={stage.name.removeprefix(f'{name}/')}", *words]
                    return f"To look into it: doit {shlex.join(words)}"
        return ""

    def outputs(self, name: str) -> Any:
        return self.target(name).outputs
