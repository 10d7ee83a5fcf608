"""Lends scratch folders to stages, so that a tool stays incremental and its old state cannot mislead it."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.events import Listener
from ipubuild.core.key import facts
from ipubuild.core.key.history import SCRATCH
from ipubuild.core.key.labels import shown
from ipubuild.core.key.manifest import working_folder
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.key.working_folder import WorkingFolder
from ipubuild.core.run.command_facts import within
from ipubuild.core.run.ledger import Ledger, Run
from ipubuild.core.run.protocol import Result, Room
from ipubuild.core.store import scratch as shelf
from ipubuild.core.store.blob import digest_of, leaves
from ipubuild.core.store.disk import size_of, survey
from ipubuild.core.store.notes import read_note, write_note
from ipubuild.core.store.records import DOUBT, OLD_STATE
from ipubuild.core.store.redaction import redacted
from ipubuild.core.store.store import Store

_INPUTS = ("file ", "folder ", "input ", "subject ")  # In a manifest.
_SCRIPT = re.compile(
    r"(?<![\w.-])(?:\w*sh|python[\d.]*|perl|node|source|\.|(?:awk|make)\b.*? -f)(?: -\w+)* ([\w./][\w./-]*)"
)


class Loan:
    """One run's use of a folder. Unless the run is noted, nobody knows what it left, which is dropped."""

    def __init__(
        self, stage: Stage, job: Job, room: Room, workspace: Workspace, listener: Listener, build: str
    ) -> None:
        assert stage.scratch_folder
        self._stage, self._job, self._room, self._workspace = stage, job, room, workspace
        self._scratch, self._build = stage.scratch_folder, build
        self._listener = listener
        self._is_command = isinstance(stage.function, Command)
        self._folder = job.folder or (
            working_folder(job, stage) if self._is_command else WorkingFolder({}, (), self._scratch)
        )
        self._recipe = {
            name: text for name, text in redacted(job.manifest).items() if not name.startswith(_INPUTS)
        }
        # A tool's state has these paths in it.
        paths = [room.place, job.toolbox.program, *job.toolbox.paths.values(), *job.toolbox.anchors.values()]
        self._recipe["paths"] = shown(list(map(str, paths)), limit=0)
        self._changed: set[str] = set()
        self.path, self.ledger = room.work / self._scratch.folder, Ledger(build)
        self.is_warm = self.is_noted = False
        self.is_old = False  # Whether the result must stay on this machine.

    def objection(self, ledger: Ledger) -> str:
        """Says why the run cannot start on this state."""
        if self._workspace.history.always and ledger.build != self._build:
            return "asked for with -a"
        if self._scratch.keep:
            return ""
        if why := ledger.outdated(self._stage.name, self._recipe, self._folder, self._now):
            return why
        if (self._workspace.from_empty or self._workspace.history.always) and not self._is_pristine(ledger):
            return "this command takes no result that rests on an earlier run"
        return ""

    def begin(self, ledger: Ledger | None) -> None:
        if ledger:
            self.ledger, self.is_warm = ledger, True
            self.is_old = not self._scratch.keep and not self._is_pristine(ledger)
            if self.is_old or ledger.build != self._build:
                ledger.build = ""
        self._changed = self.ledger.date(self._stage.name, self._folder, time.time_ns())
        self._room.dates = {name: date for name, (_, date) in self.ledger.dates.items()}
        self._room.dates_now |= self.is_warm and not self._is_command

    def note(self, found: Mapping[str, str], result: Result) -> bool:
        """Notes a run that had these facts. It returns False if that must be repeated on an empty folder."""
        has_outputs = self._is_command and result.passed is not False and not self._scratch.keep
        outputs = [name for name, _ in leaves(result.outputs)] if has_outputs else None
        if why := self._add(found, outputs, has_ended=True):
            self.give_up(why)
        return not why

    def note_failure(self, found: Mapping[str, str]) -> None:
        self._add(found, None, has_ended=False)

    def give_up(self, why: str) -> None:
        self._listener.remark(f"{self._stage.name} starts on an empty scratch folder: {why}.")
        self._workspace.history.set(SCRATCH, self._stage.name, None)

    def inherited(self, own: Mapping[str, str]) -> dict[str, str]:
        """Returns the facts that the state adds to those of a run, once that is noted."""
        found = dict(facts.FROM_AN_EARLIER_RUN if self.is_old else {})
        if self.is_warm and self.is_noted and self._stage.trace:
            names = self.ledger.read_set(self._stage.name, is_whole=not self._scratch.keep)
            names -= {f"file {name.partition(' ')[2]}" for name in own if name.startswith("missing ")}
            names = set(facts.read_set(dict.fromkeys(names - own.keys(), ""), self._job))
            # As the state was made from them, although they may have changed during the run.
            then = {} if self._scratch.keep else self.ledger.facts
            found |= self._now(names - then.keys()) | {name: then[name] for name in names & then.keys()}
        return found

    def _add(self, found: Mapping[str, str], outputs: list[str] | None, has_ended: bool) -> str:
        stage, ended, folder = self._stage, self._room.ended, self._folder
        may_mislead = self.is_warm and not self._scratch.keep
        if DOUBT in found and not self._scratch.keep:
            return "what it read is not known for sure" if may_mislead else ""
        if self._job.folder and ended and (accesses := ended.accesses):
            work = self._room.inside().work
            read, started = within(accesses.read, work, folder), within(accesses.started, work, folder)
        else:
            read = list(folder.files)
            started = [name for name, blob in folder.files.items() if blob.kind == "executable"]
        found = {name: found[name] for name in facts.read_set(found, self._job) if name != OLD_STATE}
        found |= self._now([f"{facts.SHARER} {stage.name}"] if self._scratch.name else [])
        run = Run(found, read, {*started, *_scripts(stage)}, outputs, has_ended)
        why = self.ledger.add(stage.name, self._recipe, folder, run, self._changed)
        self.is_noted = not (why and may_mislead)
        return why if may_mislead else ""

    def _is_pristine(self, ledger: Ledger) -> bool:
        return bool(self._job.folder) and ledger.is_pristine(self._stage.name, self._build, self._folder)

    def _now(self, names: Iterable[str]) -> dict[str, str]:
        states = facts.now(self._job, names := list(names), self._workspace)
        return {name: states.get(name) or self._job.manifest[name] for name in names}


class Lender:
    def __init__(self, store: Store, workspace: Workspace, listener: Listener) -> None:
        self._store, self._workspace, self._listener = store, workspace, listener
        self._sizes: dict[str, int] = {}  # Of the folders that this build has used.
        self._is_over = False

    def name(self, stage: Stage) -> str:
        assert stage.scratch_folder
        own = f"={stage.scratch_folder.name}" if stage.scratch_folder.name else stage.name
        return digest_of(os.fsencode(f"{self._workspace.history.checkout} {own}{self._workspace.salt}"))

    @contextmanager
    def lent(self, stage: Stage, job: Job, room: Room) -> Iterator[Loan]:
        """The caller holds its lock."""
        store, entry = self._store, self._entry(stage)
        loan, ledger, before = self._opened(stage, job, room, entry)
        (entry / "ledger").unlink(missing_ok=True)  # So a run that is cut short leaves no state.
        if not (ledger and _moved(shelf.waiting(entry), loan.path)):
            ledger = None
            shelf.remove_entry(entry)
            _make(loan.path)
        loan.begin(ledger)
        try:
            yield loan
        finally:
            size = self._put_back(loan.ledger, loan.path, entry) if loan.is_noted else 0
            if size:
                self._workspace.history.set(SCRATCH, stage.name, True)
            else:
                shelf.remove_entry(entry)
            store.count("scratch", size=size - before)
            self._check_size(stage, size)

    def copy(self, stage: Stage, job: Job, room: Room) -> None:
        loan, ledger, _ = self._opened(stage, job, room, entry := self._entry(stage))
        _make(loan.path)
        if ledger:
            shutil.copytree(shelf.waiting(entry), loan.path, symlinks=True, dirs_exist_ok=True)
        loan.begin(ledger)

    def _entry(self, stage: Stage) -> Path:
        store = self._store
        store.lease.hold([name := self.name(stage)])
        top = store.lease.folder if self._workspace.is_throwaway else store.disk.root
        return top / "scratch" / name

    def _opened(self, stage: Stage, job: Job, room: Room, entry: Path) -> tuple[Loan, Ledger | None, int]:
        """Returns a loan, the ledger of the state that it can build on, and the size of what is there."""
        loan = Loan(stage, job, room, self._workspace, self._listener, self._store.lease.folder.name)
        note = read_note(self._store.lease, str(entry / "ledger"))
        if not (note and shelf.waiting(entry).is_dir()):
            if self._workspace.history.get(SCRATCH, stage.name):
                loan.give_up("the last one was evicted, or a run on it did not end cleanly")
            return loan, None, note.get("size", 0)
        if why := loan.objection(ledger := Ledger(**note)):
            loan.give_up(why)
        return loan, None if why else ledger, ledger.size

    def _put_back(self, ledger: Ledger, folder: Path, entry: Path) -> int:
        """Returns its size. The tool may have removed it, or put a link in its place."""
        if folder.resolve() != folder or not folder.is_dir():
            return 0
        ledger.size, ledger.newest = survey(folder)
        try:
            shelf.put_back(folder, self._store.disk.folder(entry), self._workspace.places)
        except OSError as error:
            self._listener.warn(f"Cannot keep a scratch folder: {error}")
            return 0
        write_note(self._store.lease, str(entry / "ledger"), vars(ledger))
        return ledger.size + size_of(entry / "ledger")

    def _check_size(self, stage: Stage, size: int) -> None:
        self._sizes[self.name(stage)] = size
        total, budget = sum(self._sizes.values()), self._store.pools["scratch"].size
        if total > budget and not self._is_over and not self._workspace.is_throwaway:
            self._is_over = True
            self._listener.warn(
                f"With that of {stage.name}, this build's scratch folders hold {total / 1e6:,.1f} MB, and "
                f"their pool only {budget / 1e6:,.1f} MB. What does not fit will be dropped. To keep it, "
                "raise the size of scratch under [pool] in cache/policy.toml."
            )


def _scripts(stage: Stage) -> Iterator[str]:
    """Gives the files that a command hands to an interpreter, whatever they are called."""
    return map(os.path.normpath, _SCRIPT.findall(stage.description()))


def _make(folder: Path) -> None:
    folder.mkdir(parents=True)
    folder.chmod(0o755)


def _moved(source: Path, destination: Path) -> bool:
    """It fails if `work` now names another file system."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        source.rename(destination)
        return True
    return False
