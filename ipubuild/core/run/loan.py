"""One run on a scratch folder: whether it may build on the state there, and what that adds to its key."""

import time
from collections.abc import Iterable, Mapping

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError
from ipubuild.core.events import Listener
from ipubuild.core.key import facts
from ipubuild.core.key.history import SCRATCH
from ipubuild.core.key.labels import shown
from ipubuild.core.key.manifest import working_folder
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.working_folder import WorkingFolder
from ipubuild.core.run.command_facts import within
from ipubuild.core.run.ledger import Ledger, Run
from ipubuild.core.run.protocol import Result, Room, Unwritten
from ipubuild.core.store.blob import Key, leaves
from ipubuild.core.store.records import DOUBT, OLD_STATE
from ipubuild.core.store.redaction import redacted

_INPUTS = ("after ", "file ", "folder ", "input", "subject ")  # In a manifest.


class Loan:
    """Unless the run is noted, nobody knows what it left, which is dropped."""

    def __init__(
        self, stage: Stage, job: Job, room: Room, workspace: Workspace, listener: Listener, build: str
    ) -> None:
        assert stage.scratch_folder
        self._stage, self._job, self._room, self._workspace = stage, job, room, workspace
        self._listener, self._build, self._scratch = listener, build, stage.scratch_folder
        self._command = stage.function if isinstance(stage.function, Command) else None
        self._folder = job.folder or (
            working_folder(job, stage) if self._command else WorkingFolder({}, (), self._scratch)
        )
        self._recipe = {
            name: text for name, text in redacted(job.manifest).items() if not name.startswith(_INPUTS)
        }
        # A tool's state has these paths in it.
        paths = [room.place, job.toolbox.program, *job.toolbox.paths.values(), *job.toolbox.anchors.values()]
        self._recipe["paths"] = shown(list(map(str, paths)), limit=0)
        self._changed: set[str] = set()
        self._is_warm = False
        self._is_old = False  # Whether the state may mislead it, so that its result stays on this machine.
        self.path, self.ledger = room.work / self._scratch.folder, Ledger(build)
        self.is_noted = self.lacks_work = False

    def objection(self, ledger: Ledger) -> str:
        """Says why the run cannot start on this state."""
        is_forced = self._workspace.history.always
        if is_forced and ledger.build != self._build:
            return "asked for with -a"
        if self._scratch.keep:
            return ""
        if ledger.doubt and not (self._job.forerunners and ledger.build == self._build):
            return f"its last run was not cached, as {ledger.doubt}"
        if why := ledger.outdated(self._stage.name, self._recipe, self._folder, self._now):
            return why
        if (self._workspace.from_empty or is_forced) and not self._is_pristine(ledger):
            return "this command takes no result that rests on an earlier run"
        return ""

    def begin(self, ledger: Ledger | None) -> None:
        if ledger:
            self.ledger, self._is_warm = ledger, True
            self._is_old = not self._scratch.keep and not self._is_pristine(ledger)
            if self._is_old or ledger.build != self._build:
                ledger.build = ""
        self.lacks_work = not all(self.ledger.has_work_of(each) for each in self._job.forerunners)
        if self.lacks_work:  # It will not run.
            self.is_noted = self._is_warm
            return
        self._changed = self.ledger.date(self._stage.name, self._folder, time.time_ns())
        self._room.dates = {name: date for name, (_, date) in self.ledger.dates.items()}
        self._room.dates_now |= self._is_warm and not self._command

    def note(self, found: Mapping[str, str], result: Result) -> bool:
        """Notes a run that had these facts. It returns False if that must be repeated on an empty folder."""
        has_outputs = self._command and result.passed is not False and not self._scratch.keep
        outputs = [name for name, _ in leaves(result.outputs)] if has_outputs else None
        return self._accepts(self._add(found, outputs, has_ended=True))

    def note_failure(self, found: Mapping[str, str], error: BuildError) -> bool:
        """As `note`, for a run that gave no result."""
        why = self._add(found, None, has_ended=False)
        return self._accepts(
            "it did not give all its outputs and figures again" if isinstance(error, Unwritten) else why
        )

    def stands_for(self, key: Key) -> None:
        self.ledger.users[self._stage.name]["key"] = key

    def give_up(self, why: str) -> None:
        self._listener.remark(f"{self._stage.name} starts on an empty scratch folder: {why}.")
        self._workspace.history.set(SCRATCH, self._stage.name, None)

    def inherited(self, own: Mapping[str, str]) -> dict[str, str]:
        """Returns the facts that the state adds to those of a run, once that is noted."""
        found, keep = dict(facts.FROM_AN_EARLIER_RUN if self._is_old else {}), self._scratch.keep
        if self._is_warm and self._stage.trace:
            names = self.ledger.read_set(self._stage.name, with_others=not keep and not self._job.forerunners)
            names -= {f"file {name.partition(' ')[2]}" for name in own if name.startswith("missing ")}
            names -= {name for name in names if keep and name.startswith(facts.SHARER)}
            states = self._now(facts.read_set(dict.fromkeys(names - own.keys(), ""), self._job))
            # As the state was made from them, although they may have changed during the run.
            found |= states if keep else {name: self.ledger.facts.get(name, states[name]) for name in states}
        return found

    def _accepts(self, fault: str) -> bool:
        self.is_noted = not (fault and self._is_old)
        if not self.is_noted:
            self.give_up(fault)
        return self.is_noted

    def _add(self, found: Mapping[str, str], outputs: list[str] | None, has_ended: bool) -> str:
        stage, ended, folder = self._stage, self._room.ended, self._folder
        if self._job.folder and ended and (accesses := ended.accesses):
            work, programs = self._room.inside().work, list(accesses.started)
            read, started = within(accesses.read, work, folder), within(programs, work, folder)
        else:
            read, programs = list(folder.files), []
            started = [name for name, blob in folder.files.items() if blob.kind == "executable"]
        started += self._command.scripts() if self._command else ()
        own = {name: found[name] for name in facts.read_set(found, self._job) if name != OLD_STATE}
        own |= self._now([f"{facts.SHARER} {stage.name}"] if self._scratch.name else [])
        has_cargo = any(path.endswith("/cargo") for path in programs)
        run = Run(own, read, set(started), outputs, has_ended, has_cargo)
        fault = self.ledger.add(stage.name, self._recipe, folder, run, self._changed)
        self.ledger.doubt = found.get(DOUBT, self.ledger.doubt)
        return self.ledger.doubt or fault

    def _is_pristine(self, ledger: Ledger) -> bool:
        """Says whether all the state is the work of other stages in this build, and the key can cover it."""
        others = ledger.users.keys() - {each.stage.name for each in self._job.forerunners}
        if ledger.build != self._build or not others:
            return ledger.build == self._build
        if not self._job.folder or self._stage.name in others or not ledger.has_commands_of(others):
            return False
        has_their_tools = not any(facts.is_foreign(name, self._job) for name in ledger.facts)
        return bool(self._job.forerunners) or (has_their_tools and ledger.is_within(self._folder))

    def _now(self, names: Iterable[str]) -> dict[str, str]:
        """Returns how facts stand, less those that only another stage can tell."""
        names = [name for name in names if not facts.is_foreign(name, self._job)]
        states = facts.now(self._job, names, self._workspace)
        return {name: states.get(name) or self._job.manifest[name] for name in names}
