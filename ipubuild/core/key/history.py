"""What the last builds in this checkout saw. It saves time and explains misses; no result rests on it."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipubuild.core.declare.stage import Family, Node, Stage
from ipubuild.core.events import UNCHANGED, Arrival, Done, Failure
from ipubuild.core.key.reasons import differences
from ipubuild.core.store.blob import Key, digest_of
from ipubuild.core.store.notes import decoded, encoded_note, read_note, write_note
from ipubuild.core.store.records import DOUBT, Record
from ipubuild.core.store.store import Store

VERSION = 1

# Sections.
FILES = "files"
CHECKSUMS = "checksums"
SECTIONS = "sections of files"
CODE = f"code for {sys.implementation.cache_tag}"
SITES = "distributions"
LIBRARIES = "installations"
BY_PATH = FILES, CHECKSUMS, SECTIONS, CODE, SITES, LIBRARIES  # How their names start.
ARRIVALS = "arrivals"
FORGOTTEN = "forgotten"
FAILURES = "failures"
SCRATCH = "stages with a scratch folder"
STATEFUL = "stages with state outside"


class History:
    def __init__(self, store: Store, root: Path, always: bool) -> None:
        self._lease, self._records = store.lease, store.records
        self.always, self.began = always, time.time()
        # Relative, so that a checkout that moves with its store is still itself.
        self.checkout = digest_of(os.fsencode(os.path.relpath(root, store.disk.root)))[:32]
        self._note = f"projects/{self.checkout}-{VERSION}"
        self._loaded = encoded_note(self._lease, self._note, is_observed=True)
        self._sections: dict[str, dict[str, Any]] = decoded(self._loaded)
        self._has_grown = False
        self._changes: dict[tuple[str, str], Any] = {}

    def get(self, section: str, name: str) -> Any:
        return self._sections.get(section, {}).get(name)

    def set(self, section: str, name: str, value: Any) -> None:
        """None removes the entry."""
        if (before := self.get(section, name)) != value:
            self._has_grown |= before is None
            self._sections.setdefault(section, {})[name] = self._changes[section, name] = value

    def save(self) -> None:
        """Lays this build's changes over whatever overlapping builds have saved since it began."""
        if not self._changes:
            return
        saved = encoded_note(self._lease, self._note, is_observed=True)
        sections = self._sections.copy() if saved == self._loaded else decoded(saved)
        changes, self._changes = self._changes, {}
        for (section, name), value in list(changes.items()):
            sections.setdefault(section, {})[name] = value
        for section, entries in sections.items():
            may_be_gone = self._has_grown and section.startswith(BY_PATH)
            sections[section] = {
                name: value
                for name, value in entries.copy().items()
                if value is not None and (not may_be_gone or os.access(name, os.F_OK))
            }
        write_note(self._lease, self._note, sections, is_observed=True)

    def arrival(self, name: str) -> Arrival | None:
        return Arrival(**saved) if (saved := self.get(ARRIVALS, name)) else None

    def last_record(self, stage: Stage) -> Record | None:
        return self._records.find(last.key, stage.pool) if (last := self.arrival(stage.name)) else None

    def failure(self, name: str) -> Failure | None:
        saved = read_note(self._lease, note) if (note := self.get(FAILURES, name)) else {}
        return Failure(**saved) if saved else None

    def note_failure(self, name: str, error: str, log: bytes) -> None:
        """It has a file of its own, as every build reads the history and a log may be long."""
        note = f"{self._note}-failure-{digest_of(os.fsencode(name))[:32]}"
        write_note(self._lease, note, Failure(time.time(), error, log.decode(errors="replace"))._asdict())
        self.set(FAILURES, name, note)

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.set(FORGOTTEN, node.name, True)

    def hand_down(self, family: Family, members: Iterable[Stage]) -> None:
        """A family may be forgotten before its members are known."""
        if self.get(FORGOTTEN, family.name):
            self.forget(members)
            self.set(FORGOTTEN, family.name, None)

    def is_at(self, name: str, key: Key) -> bool:
        """Whether a stage last had this key, and has neither failed nor been forgotten since."""
        has_key = (self.get(ARRIVALS, name) or {}).get("key") == key
        return has_key and not self.get(FORGOTTEN, name) and not self.get(FAILURES, name)

    def forced(self, stage: Stage) -> str:
        """Why the stage must run whatever the store holds, if it must."""
        if self.always:
            return "asked for with -a"
        return "forgotten" if self.get(FORGOTTEN, stage.name) else ""

    def why_missed(self, stage: Stage, key: Key, manifest: dict[str, str]) -> str:
        if not (last := self.arrival(stage.name)):
            return "not built here before"
        if last.key == key:
            return "its record was evicted or damaged"
        if record := self.last_record(stage):
            if why := record.manifest.get(DOUBT):
                return f"its last result was not cached: {why}"
            return differences(record.manifest, manifest)
        return "it changed, and its last record has gone"

    def why_kept(self, stage: Stage, key: Key) -> str:
        return UNCHANGED if self._had(stage, key) else "already in the store"

    def note(self, done: Done) -> bool:
        """Returns whether the result is new to this checkout."""
        if done.stage.pool == "candidate":
            return False
        if is_new := done.outcome != "local" or not self._had(done.stage, done.key):
            arrival = Arrival(done.key, done.outcome, done.reason, self.began, time.time())
            self.set(ARRIVALS, done.stage.name, arrival._asdict())
        self.set(FORGOTTEN, done.stage.name, None)
        if note := self.get(FAILURES, done.stage.name):
            self.set(FAILURES, done.stage.name, None)
            with suppress(OSError):
                (self._lease.disk.root / note).unlink()
        return is_new

    def _had(self, stage: Stage, key: Key) -> bool:
        return (last := self.arrival(stage.name)) is not None and last.key == key
