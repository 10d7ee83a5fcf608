"""Lends scratch folders to stages, and takes them back."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ipubuild.core.declare.stage import Stage
from ipubuild.core.events import Listener
from ipubuild.core.key.history import SCRATCH
from ipubuild.core.key.resolver import Forerunner, Job, Workspace
from ipubuild.core.run.ledger import Ledger
from ipubuild.core.run.loan import Loan
from ipubuild.core.run.protocol import Room
from ipubuild.core.store import scratch as shelf
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.disk import size_of, survey
from ipubuild.core.store.notes import read_note, write_note
from ipubuild.core.store.store import Store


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
                self._workspace.history.set(SCRATCH, stage.name, entry.name)
            else:
                shelf.remove_entry(entry)
            store.count("scratch", size=size - before)
            self._check_size(stage, size)

    def has_work_of(self, forerunner: Forerunner) -> bool:
        note = read_note(self._store.lease, str(self._entry(forerunner.stage) / "ledger"))
        return bool(note) and Ledger(**note).has_work_of(forerunner)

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
            if self._workspace.history.get(SCRATCH, stage.name) == entry.name:
                loan.give_up("the last one was evicted, or a run on it did not end cleanly")
            return loan, None, note.get("size", 0)
        why = loan.objection(ledger := Ledger(**note))
        if not why and survey(shelf.waiting(entry)).stamp != ledger.stamp:
            why = "the last one was altered between runs"
        if why:
            loan.give_up(why)
        return loan, None if why else ledger, ledger.size

    def _put_back(self, ledger: Ledger, folder: Path, entry: Path) -> int:
        """Returns its size. The tool may have removed it, or put a link in its place."""
        if folder.resolve() != folder or not folder.is_dir():
            return 0
        ledger.size, ledger.newest, ledger.stamp = survey(folder)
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
            from rich.filesize import decimal

            self._is_over = True
            self._listener.warn(
                f"With that of {stage.name}, this build's scratch folders hold {decimal(total)}, and "
                f"their pool only {decimal(int(budget))}. What does not fit will be dropped. To keep it, "
                "raise the size of scratch under [pool] in cache/policy.toml."
            )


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
