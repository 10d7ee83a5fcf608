"""What the state in a scratch folder was made from, and whether a run may build on it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from ipubuild.core.key.facts import OF_PYTHON, SHARER
from ipubuild.core.key.reasons import differences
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


class User(TypedDict):
    """What the runs of one stage have added."""

    recipe: dict[str, str]  # Its first key's manifest, less its inputs.
    facts: dict[str, str]
    uses: list[str]
    outputs: list[str]


@dataclass
class Ledger:
    """It covers all runs since the folder was empty.

    A *use* is a fact about the working folder, or `read NAME` or `program NAME` for an input that was opened.
    """

    build: str  # The one that found the folder empty, until a run builds on other work than that.
    size: int = 0
    newest: int = 0  # The latest time of anything in the folder, in nanoseconds.
    dates: dict[str, tuple[str, int]] = field(default_factory=dict)  # Each input's content and time.
    facts: dict[str, str] = field(default_factory=dict)  # Those about things outside.
    uses: dict[str, str] = field(default_factory=dict)  # What each found, the last time that it was made.
    users: dict[str, User] = field(default_factory=dict)

    def outdated(self, stage: str, recipe: dict[str, str], folder: WorkingFolder, now: States) -> str:
        """Says what has changed, of all that a tool cannot be relied on to notice."""
        user = self.users.get(stage) or _new_user(recipe)
        known = self.facts | user["facts"]
        own = set(user["uses"])
        for use, state in self.uses.items():
            kind, _, name = use.partition(" ")
            if kind == "program" and (use in own or name in folder.files) and state != folder.entry(name):
                return f"file changed: {name}"
        return differences(user["recipe"], recipe) or differences(known, now(known))

    def is_pristine(self, stage: str, build: str, folder: WorkingFolder) -> bool:
        """Says whether all of it came from other stages of this build, and from inputs that this one has."""
        return (
            self.build == build
            and stage not in self.users
            and all(self.facts.get(f"{SHARER} {name}", ABSENT) != ABSENT for name in self.users)
            and all(state == _state(use, folder) for use, state in self.uses.items())
        )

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
        user["recipe"] = recipe
        uses = {use: _state(use, folder) for use in self._uses_of(run, folder)}
        faults = [
            *(f"{name} changed" for name, state in run.facts.items() if self.facts.get(name, state) != state),
            *(f"file changed: {name}" for name in changed if is_known and f"program {name}" in uses),
        ]
        self.uses |= uses
        if run.has_ended:
            missed = [use for use in user["uses"] if self.uses[use] != _state(use, folder)]
            faults += [f"it may have missed a change to {use.partition(' ')[2]}" for use in missed]
        if run.outputs is not None:
            faults += [f"it did not write {name} again" for name in {*user["outputs"]} - {*run.outputs}]
            user["outputs"] = sorted(run.outputs)
        user["uses"] = sorted({*user["uses"], *uses})
        for name, state in run.facts.items():
            if (kind := name.partition(" ")[0]) not in KINDS:
                (user["facts"] if kind in _OF_ONE_STAGE else self.facts)[name] = state
        return min(faults, default="")

    def read_set(self, stage: str, is_whole: bool) -> set[str]:
        """Returns the facts that the stage's result may rest on. `is_whole` adds other stages' inputs."""
        uses = self.uses if is_whole else self.users[stage]["uses"]
        sharers = {f"{SHARER} {name}" for name in ([stage] if is_whole else self.users)}
        return {
            *(use for use in uses if use.partition(" ")[0] in KINDS),
            *(self.facts.keys() - sharers),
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
        return uses


def _new_user(recipe: dict[str, str]) -> User:
    return {"recipe": recipe, "facts": {}, "uses": [], "outputs": []}


def _state(use: str, folder: WorkingFolder) -> str:
    return folder.state(*use.split(" ", 1))
