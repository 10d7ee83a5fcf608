"""Targets and their actions."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from ipubuild.core.declare.stage import Node, Stage, check_name
from ipubuild.core.declare.walk import mentioned, walk
from ipubuild.core.errors import BuildError, suggestion

# Their names, or for each name an example of a value and a description, which `doit help` shows.
Variables = Sequence[str] | Mapping[str, tuple[str, str]]


@dataclass(frozen=True)
class Action:
    """The task `<action>:<target>`: makes `needs`, then calls `function(context, **args)` in doit."""

    doc: str
    function: str | None = None
    _: KW_ONLY
    needs: Sequence[Any] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    variables: Variables = ()
    inherits: Literal["all", "no variants", "none"] = "all"  # Which of the targets' variables it uses.
    in_turn: bool = False  # It follows the tasks before it on the command line, and precedes those after.
    edits: bool = False  # It is in turn, and writes files that stages read. The tasks after it see that.
    builds: bool = False  # Its function makes stages itself, so it follows the tasks that they are `after`.
    consults_team: bool = False  # A command that has it asks the remote for revocations and newer verdicts.
    from_empty: bool = False  # A command that has it uses no result made on an earlier build's state.
    only_asks: bool = False  # It says what builds did or would do, and so leaves build/last-run.json alone.
    delivers: bool = False  # It also does `build:<target>`.

    def __post_init__(self) -> None:
        _check_descriptions(self.variables)


@dataclass(frozen=True, eq=False)
class Target:
    """What `build:<name>` delivers to `build/<name>/`: a stage that makes a folder, or inputs by name."""

    name: str
    outputs: Any
    _: KW_ONLY
    actions: Mapping[str, Action] = field(default_factory=dict)
    variables: Variables = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # For workflows, such as the rule's `[gate]`.
    defaults: Mapping[str, str] = field(default_factory=dict)  # Internal: its rule's `[variables]`.

    def __post_init__(self) -> None:
        check_name(self.name)
        _check_descriptions(self.variables)
        if "/" in self.name or self.name.startswith(".") or self.name == "last-run.json":
            raise BuildError(f"{self.name!r} cannot name a target, whose name is that of a folder in build/.")
        for verb, action in self.actions.items():
            if not isinstance(action, Action) or not isinstance(action.function, str | None):
                raise BuildError(f'{verb}:{self.name} must be an Action, its function as "module:function".')

    @property
    def judged(self) -> list[Any]:
        """What it delivers, and all its verdicts."""
        return [self.outputs, self._checks]

    @property
    def measured(self) -> list[Any]:
        """The same if a verdict may have figures for its lock, or else only what it delivers."""
        declare = (not isinstance(node, Stage) or node.figures for node in mentioned(self._checks))
        return self.judged if self.settings.get("figures") or any(declare) else [self.outputs]

    @property
    def _checks(self) -> Sequence[Any]:
        return self.actions["validate"].needs if "validate" in self.actions else ()

    def nodes(self) -> list[Node]:
        """Its own stages and families, each after those that it reads."""
        needs = [action.needs for action in self.actions.values()]
        return [visit.node for visit in walk([self.outputs, needs])]

    def stage(self, name: str) -> Node:
        nodes = {node.name.removeprefix(f"{self.name}/"): node for node in self.nodes()}
        if name not in nodes:
            raise BuildError(f"{self.name} has no stage {name!r}. {suggestion(name, nodes)}")
        return nodes[name]


def _check_descriptions(variables: Variables) -> None:
    for name, pair in variables.items() if isinstance(variables, Mapping) else ():
        if not isinstance(pair, tuple | list) or [isinstance(each, str) for each in pair] != [True, True]:
            raise BuildError(f"The variable {name} needs two strings, (example, description), not {pair!r}.")
