"""What the state in a scratch folder was made from, and whether a run may build on it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from ipubuild.core.key.facts import OF_PYTHON, SHARER
from ipubuild.core.key.reasons import differences
from ipubuild.core.key.resolver import Forerunner
from ipubuild.core.key.working_folder import ABSENT, KINDS, WorkingFolder
from ipubuild.core.run.protocol import INPUT_TIME

# Like a program that is run, these say how to build. Tools keep what they made under an earlier version.
_INSTRUCTIONS = re.compile(
    r"(^|/)((GNUm|M|m)akefile[^/]*|CMakeLists\.txt|CMake(User)?Presets\.json)$"
    r"|\.(mk|mak|cmake|sh|bash|py|pl|rb|jar|so[.\d]*)$"
)
_OF_ONE_STAGE = ("place", "link", *OF_PYTHON)  # Kinds of fact that another stage would read otherwise.
States = Callable[[Iterable[str]], dict[str, str]]  # How these facts stand now.


class Run(NamedTuple):
    """What a run did."""

    facts: Mapping[str, str]
    read: Collection[str]  # The names in its working folder that it opened, or tried to.
    started: Collection[str]  # Those that it ran.
    outputs: Collection[str] | None  # A command's, if it succeeded.
    has_ended: bool  # Whether it gave a result. After an error, the next run may do the rest.
    has_cargo: bool


class User(TypedDict):
    """What the runs of one stage have added."""

    recipe: dict[str, str]  # Its first key's manifest, less its inputs.
    facts: dict[str, str]
    uses: list[str]
    outputs: list[str]
    key: str  # Of the result that its last run stands for, if there is one.


@dataclass
class Ledger:
    """It covers all runs since the folder was empty.

    A *use* is a fact about the working folder, or `read NAME` or `program NAME` for an input that was opened.
    """

    build: str  # The one that found the folder empty, until a run builds on other work than that.
    doubt: str = ""  # Why this may not be all.
    size: int = 0
    newest: int = 0  # The latest time of anything in the folder, in nanoseconds.
    stamp: int = 0  # Of the folder, as the last run left it.
    dates: dict[str, tuple[str, int]] = field(default_factory=dict)  # Each input's content and time.
    facts: dict[str, str] = field(default_factory=dict)  # Those about things outside.
    uses: dict[str, str] = field(default_factory=dict)  # What each found, the last time that it was made.
    users: dict[str, User] = field(default_factory=dict)

    def outdated(self, stage: str, recipe: dict[str, str], folder: WorkingFolder, now: States) -> str:
        """Says what has changed, of all that a tool cannot be relied on to notice."""
        user = self.users.get(stage) or _new_user(recipe)
        own = set(user["uses"])
        for use, state in self.uses.items():
            kind, _, name = use.partition(" ")
            if kind == "program" and (use in own or name in folder.files) and state != folder.entry(name):
                return f"file changed: {name}"
        known = self.facts | user["facts"]
        return differences(user["recipe"], recipe) or differences(known, known | now(known))

    def has_work_of(self, forerunner: Forerunner) -> bool:
        """Says whether the folder has the work behind that result."""
        return (user := self.users.get(forerunner.stage.name)) is not None and user["key"] == forerunner.key

    def is_within(self, folder: WorkingFolder) -> bool:
        """Says whether a working folder has all the inputs that the runs have used."""
        return all(state == _state(use, folder) for use, state in self.uses.items())

    def has_commands_of(self, stages: Iterable[str]) -> bool:
        return all(self.facts.get(f"{SHARER} {name}", ABSENT) != ABSENT for name in stages)

    def date(self, stage: str, folder: WorkingFolder, now: int) -> set[str]:
        """Makes each input that has changed newer than all the state, and returns their names."""
        contents, time = folder.contents(), max(now, self.newest + 1) if self.users else INPUT_TIME
        for use in self.users[stage]["uses"] if stage in self.users else ():
            if (name := use.partition(" ")[2]) not in contents:
                self.dates.pop(name, None)
        changed = {name for name, state in contents.items() if self.dates.get(name, [""])[0] != state}
        self.dates |= {name: (contents[name], time) for name in changed}
        return changed

    def add(
        self, stage: str, recipe: dict[str, str], folder: WorkingFolder, run: Run, changed: Collection[str]
    ) -> str:
        """Notes a run, and says why a run on an empty folder may give another result, if it may."""
        is_known, user = stage in self.users, self.users.setdefault(stage, _new_user(recipe))
        user["recipe"], user["key"] = recipe, ""
        uses = {use: _state(use, folder) for use in self._uses_of(run, folder)}
        faults = [
            *(f"{name} changed" for name, state in run.facts.items() if self.facts.get(name, state) != state),
            *(f"file changed: {name}" for name in changed if is_known and f"program {name}" in uses),
        ]
        stale = {use: now for use in user["uses"] if (now := _state(use, folder)) != self.uses[use]}
        uses |= {use: now for use, now in stale.items() if run.has_cargo and _is_left_to_cargo(use, folder)}
        for use in stale:
            name = use.partition(" ")[2]
            if run.has_ended and use not in uses:
                faults.append(f"it may have missed a change to {name}")
            elif not run.has_ended and not run.has_cargo and use == f"read {name}" and stale[use] == ABSENT:
                faults.append(f"it may have failed only because it once read {name}")
        self.uses |= uses
        if run.outputs is not None:
            faults += [f"it did not write {name} again" for name in {*user["outputs"]} - {*run.outputs}]
            user["outputs"] = sorted(run.outputs)
        user["uses"] = sorted({*user["uses"], *uses})
        for name, state in run.facts.items():
            if (kind := name.partition(" ")[0]) not in KINDS:
                (user["facts"] if kind in _OF_ONE_STAGE else self.facts)[name] = state
        return min(faults, default="")

    def read_set(self, stage: str, with_others: bool) -> set[str]:
        """Returns the facts that the stage's result may rest on, perhaps with those of the others' inputs."""
        uses = self.uses if with_others else self.users[stage]["uses"]
        return {
            *(use for use in uses if use.partition(" ")[0] in KINDS),
            *(self.facts.keys() - {f"{SHARER} {stage}"}),
            *self.users[stage]["facts"],
        }

    def _uses_of(self, run: Run, folder: WorkingFolder) -> set[str]:
        uses = {f"read {name}" for name in run.read}
        uses |= {f"program {name}" for name in run.read if name in run.started or _INSTRUCTIONS.search(name)}
        for fact in run.facts:
            kind, _, name = fact.partition(" ")
            if kind in KINDS:
                uses.add(f"file {name}" if kind == "missing" else fact)
            if kind == "missing" and f"read {name}" in self.uses:  # It has seen that the file is gone.
                uses.add(f"read {name}")
        # A needed output in the folder itself is the tool's own work.
        return {use for use in uses if not (folder.scratch and folder.scratch.holds(use.partition(" ")[2]))}


def _new_user(recipe: dict[str, str]) -> User:
    return {"recipe": recipe, "facts": {}, "uses": [], "outputs": [], "key": ""}


def _is_left_to_cargo(use: str, folder: WorkingFolder) -> bool:
    """Cargo knows every source and manifest that a crate has now, and uses nothing made from others."""
    kind, _, name = use.partition(" ")
    return name.endswith((".rs", "Cargo.toml")) or (kind in KINDS and folder.entry(name) == ABSENT)


def _state(use: str, folder: WorkingFolder) -> str:
    return folder.state(*use.split(" ", 1))
