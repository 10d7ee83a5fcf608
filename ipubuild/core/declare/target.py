"""Targets, their actions, and the project that has them."""

import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from ipubuild.core.declare.stage import Node, Stage, check_name
from ipubuild.core.declare.walk import walk
from ipubuild.core.errors import BuildError, suggestion


@dataclass(frozen=True)
class Action:
    """The task `<action>:<target>`: makes `needs`, then calls `function(context, **args)` in doit."""

    doc: str
    function: str | None = None
    _: KW_ONLY
    needs: Sequence[Any] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    variables: Sequence[str] = ()
    in_turn: bool = False  # It follows the tasks before it on the command line, and precedes those after.
    builds: bool = False  # Its function makes stages itself, so it follows the tasks that they are `after`.
    consults_team: bool = False  # A command that has it asks the remote for revocations and newer verdicts.
    delivers: bool = False  # It also does `build:<target>`.


@dataclass(frozen=True, eq=False)
class Target:
    """What `build:<name>` delivers to `build/<name>/`: a stage that makes a folder, or inputs by name."""

    name: str
    outputs: Any
    _: KW_ONLY
    actions: Mapping[str, Action] = field(default_factory=dict)
    variables: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # For workflows, such as the rule's `[gate]`.
    defaults: Mapping[str, str] = field(default_factory=dict)  # Internal: its rule's `[variables]`.

    def __post_init__(self) -> None:
        check_name(self.name)
        if "/" in self.name or self.name.startswith(".") or self.name == "last-run.json":
            raise BuildError(f"{self.name!r} cannot name a target, whose name is that of a folder in build/.")

    def nodes(self) -> list[Node]:
        """Its own stages and families, each after those that it reads."""
        needs = [action.needs for action in self.actions.values()]
        return [visit.node for visit in walk([self.outputs, needs])]

    def stage(self, name: str) -> Node:
        nodes = {node.name.removeprefix(f"{self.name}/"): node for node in self.nodes()}
        if name not in nodes:
            raise BuildError(f"{self.name} has no stage {name!r}. {suggestion(name, nodes)}")
        return nodes[name]


class Project:
    """Targets are made on first use, so a broken rule stops only what needs it."""

    def __init__(
        self,
        root: Path,
        makers: Mapping[str, Callable[[], Target]],
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.root = root
        self._variables = variables or {}
        self.globs: list[str] = []  # The patterns that the makers have looked for, even in vain.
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
                    words = [f"{each}={value}" for each, value in self._variables.items() if each in taken]
                    words = [f"debug:{name}", f"stage={stage.name.removeprefix(f'{name}/')}", *words]
                    return f"To look into it: doit {shlex.join(words)}"
        return ""

    def outputs(self, name: str) -> Any:
        return self.target(name).outputs
