"""Stages, their outputs, and families of them."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ipubuild.core.declare.figures import check_declared
from ipubuild.core.declare.scratch import Scratch
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.units import AGES, SIZES, quantity

_INTERPRETER = r"\w*sh|python[\d.]*|perl|node|source|\.|(?:awk|make)\b.*? -f"
_SCRIPT = rf"(?<![\w.-])(?:{_INTERPRETER})(?=(?: -\w+)* ([\w./][\w./-]*))"


@dataclass(frozen=True)
class Command:
    """A program to run in a fresh folder. `command()` makes the stage around it."""

    run: tuple[str, ...]
    outputs: tuple[str, ...]
    environment: Mapping[str, str]
    subject: tuple[str, ...] = ()  # Patterns for all of its working folder that a verdict is keyed on.

    def scripts(self) -> set[str]:
        """Returns the files that it hands to an interpreter, whatever they are called."""
        return set(map(os.path.normpath, re.findall(_SCRIPT, " ".join(self.run))))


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
    scratch: str | Mapping[str, Any] | None = None
    exclusive: str | None = None
    shared: bool = True
    after: Sequence[str] = ()
    secrets: Sequence[str] = ()
    any_python: bool = False
    trace: bool = True
    network: bool | None = None  # By default only a verdict has it.
    cpu: bool = False
    timeout: str | None = None
    retries: int = 0
    cores: int = 1
    memory: str | None = None
    figures: Sequence[str] | Mapping[str, str] = ()  # Their names, or a regular expression for each.
    scratch_folder: Scratch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_name(self.name)
        if not isinstance(self.function, Command) and not re.fullmatch(r"[\w.]+:\w+", str(self.function)):
            raise BuildError(f'{self.name}: name the function as "module:function", not {self.function!r}.')
        if self.scratch is not None:
            with prefixed(self.name):
                object.__setattr__(self, "scratch_folder", Scratch.of(self.scratch))
        if self.figures != ():
            with prefixed(self.name):
                check_declared(self.figures)
        if not isinstance(self.secrets, list | tuple) or not all(
            isinstance(name, str) for name in self.secrets
        ):
            raise BuildError(f"{self.name}: secrets must be a list of the names of environment variables.")
        settings = self.function.environment if isinstance(self.function, Command) else {}
        for name in self.secrets:
            if name in self.env or name in settings:
                raise BuildError(
                    f"{self.name}: {name} is in env, which is keyed, and in secrets, which is not."
                )
        for setting in "trace", "cpu", "shared", *(() if self.network is None else ["network"]):
            if not isinstance(value := getattr(self, setting), bool):
                raise BuildError(f"{self.name}: {setting} must be true or false, not {value!r}.")
        for setting, least in ("retries", 0), ("cores", 1):
            if type(value := getattr(self, setting)) is not int or value < least:
                raise BuildError(
                    f"{self.name}: {setting} must be a whole number from {least}, not {value!r}."
                )
        if not self.seconds_allowed():
            raise BuildError(f"{self.name}: timeout must be above zero.")
        self.bytes_reserved()

    @property
    def has_network(self) -> bool:
        """Whether it promises that what servers tell it does not change its result."""
        return self.is_verdict if self.network is None else self.network

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.function, str) and self.function.startswith("ipubuild.")

    @property
    def is_verdict(self) -> bool:
        """Whether it judges: its result is a pass or a failure, and either one is kept."""
        return self.pool == "verdict"

    @property
    def subject(self) -> tuple[str, ...]:
        return self.function.subject if isinstance(self.function, Command) else ()

    @property
    def is_users_function(self) -> bool:
        return isinstance(self.function, str) and not self.is_built_in

    def may_give(self, figure: str) -> bool:
        """A function need not declare its figures."""
        return figure in self.figures or self.is_users_function

    def seconds_allowed(self) -> float:
        if self.timeout is None:
            return math.inf
        return quantity(self.timeout, AGES, f"{self.name}: timeout", "10 minutes")

    def bytes_reserved(self) -> float:
        return 0 if self.memory is None else quantity(self.memory, SIZES, f"{self.name}: memory", "6 GB")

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
    may_wait: bool = True  # Internal. False promises that no member waits for a task that `over` does not.

    def __post_init__(self) -> None:
        check_name(self.name)


Node = Stage | Family


def verdicts_among(nodes: Iterable[Node]) -> list[Stage]:
    return [node for node in nodes if isinstance(node, Stage) and node.is_verdict]


def check_name(name: str) -> None:
    if not name or "=" in name or "*" in name:
        raise BuildError(f"{name!r} cannot be a name: doit gives '=' and '*' meanings of their own.")
