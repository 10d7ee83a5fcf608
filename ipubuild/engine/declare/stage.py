"""Declarations of stages and targets. Nothing here reads a file or runs anything."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ipubuild.engine.declare.inputs import Built, Merged
from ipubuild.errors import BuildError, suggestion


@dataclass(frozen=True)
class Command:
    """A program to run in a fresh folder. `engine.command.command` makes the stage around it."""

    run: tuple[str, ...]
    outputs: tuple[str, ...]
    environment: Mapping[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """A call of `function`, named as "module:function", whose result is kept. See docs/stages.md."""

    name: str
    function: str | Command
    args: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    pool: str = "program"
    split: bool = False
    libraries: Sequence[str] = ()
    env: Sequence[str] = ()
    scratch: str | None = None
    exclusive: str | None = None
    shared: bool = True
    after: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_name(self.name)
        if not isinstance(self.function, Command) and not re.fullmatch(r"[\w.]+:\w+", str(self.function)):
            raise BuildError(f'{self.name}: name the function as "module:function", not {self.function!r}.')
        if self.scratch is not None and not re.fullmatch(r"\.?\w[\w.-]*", self.scratch):
            raise BuildError(f"{self.name}: scratch must be a folder's plain name, not {self.scratch!r}.")

    def description(self) -> str:
        return " ".join(self.function.run) if isinstance(self.function, Command) else self.function

    def __getitem__(self, name: str) -> "Output":
        return Output(self, (name,))

    def __repr__(self) -> str:
        return f"Stage({self.name!r})"

    __iter__ = None


@dataclass(frozen=True)
class Output:
    """One named part of a stage's result."""

    stage: Stage
    path: tuple[str, ...]

    def __getitem__(self, name: str) -> "Output":
        return Output(self.stage, (*self.path, name))

    __iter__ = None


@dataclass(frozen=True, eq=False)
class Family:
    """One stage for each entry of `over`, made by `member(key, the entry as plain JSON)` once it is known."""

    name: str
    over: Stage | Output
    member: Callable[[str, Any], Stage]

    def __post_init__(self) -> None:
        _check_name(self.name)


Node = Stage | Family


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


@dataclass(frozen=True, eq=False)
class Target:
    """What `build:<name>` delivers to `build/<name>/`: a stage that makes a folder, or inputs by name."""

    name: str
    outputs: Any
    _: KW_ONLY
    actions: Mapping[str, Action] = field(default_factory=dict)
    variables: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # For workflows, such as the rule's `[gate]`.

    def __post_init__(self) -> None:
        _check_name(self.name)
        if "/" in self.name or self.name.startswith(".") or self.name == "last-run.json":
            raise BuildError(f"{self.name!r} cannot name a target, whose name is that of a folder in build/.")

    def nodes(self) -> list[Node]:
        """Its own stages and families, each after those that it reads."""
        return in_order([self.outputs, [action.needs for action in self.actions.values()]])

    def stage(self, name: str) -> Node:
        nodes = {node.name.removeprefix(f"{self.name}/"): node for node in self.nodes()}
        if name not in nodes:
            raise BuildError(f"{self.name} has no stage {name!r}. {suggestion(name, nodes)}")
        return nodes[name]


Targets = Callable[[str], Target]


def mentioned(value: Any, targets: Targets | None = None) -> Iterator[Node]:
    """The stages and families in an input. Given `targets`, that includes the ones behind a `Built`."""
    if isinstance(value, Stage | Family):
        yield value
    elif isinstance(value, Output):
        yield value.stage
    elif isinstance(value, Built) and targets:
        yield from mentioned(targets(value.target).outputs, targets)
    elif isinstance(value, Merged):
        yield from mentioned(value.folders, targets)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, str | int | float):
                yield from mentioned(item, targets)


def needs(node: Node, targets: Targets | None = None) -> list[Node]:
    return list(dict.fromkeys(mentioned(node.args if isinstance(node, Stage) else node.over, targets)))


def in_order(value: Any, targets: Targets | None = None, skip: Container[Node] = ()) -> list[Node]:
    """All that an input needs, each after what it needs in turn, short of families' members."""
    ordered: dict[Node, None] = {}
    path: dict[Node, None] = {}
    pending = [mentioned(value, targets)]
    while pending:
        node = next(pending[-1], None)
        if node is None:
            pending.pop()
            if path:
                ordered[path.popitem()[0]] = None
        elif node in path:
            names = [step.name for step in list(path)[list(path).index(node) :]]
            raise BuildError(f"These stages need each other: {' -> '.join([*names, node.name])}")
        elif node not in ordered and node not in skip:
            path[node] = None
            pending.append(iter(needs(node, targets)))
    return list(ordered)


def _check_name(name: str) -> None:
    if not name or "=" in name or "*" in name:
        raise BuildError(f"{name!r} cannot be a name: doit gives '=' and '*' meanings of their own.")
