"""What the last builds in this checkout saw. It saves time and explains misses; no result rests on it."""

import os
import sys
from pathlib import Path
from typing import Any

from ipubuild.store.blob import digest_of
from ipubuild.store.store import Store

VERSION = 1

# Sections.
FILES = "files"
CODE = f"code for {sys.implementation.cache_tag}"
SITES = "sites"
BY_PATH = {FILES, CODE, SITES}
KEYS = "keys"
ARRIVALS = "arrivals"  # How each stage came by its present key. A no-op leaves these alone.
FORGOTTEN = "forgotten"


class History:
    def __init__(self, store: Store, root: Path) -> None:
        self._store = store
        # Relative, so that a checkout that moves with its store is still itself.
        self.checkout = digest_of(os.fsencode(os.path.relpath(root, store.disk.root)))[:32]
        self._name = f"projects/{self.checkout}-{VERSION}"
        self._sections: dict[str, dict[str, Any]] = store.read_note(self._name)
        self._changes: dict[tuple[str, str], Any] = {}

    def get(self, section: str, name: str) -> Any:
        return self._sections.get(section, {}).get(name)

    def set(self, section: str, name: str, value: Any) -> None:
        """None removes the entry."""
        if self.get(section, name) != value:
            self._sections.setdefault(section, {})[name] = self._changes[section, name] = value

    def save(self) -> None:
        """Lays this build's changes over whatever overlapping builds have saved since it began."""
        if not self._changes:
            return
        sections = self._store.read_note(self._name)
        for (section, name), value in list(self._changes.items()):
            sections.setdefault(section, {})[name] = value
        for section, entries in sections.items():
            sections[section] = {
                name: value
                for name, value in entries.items()
                if value is not None and (section not in BY_PATH or os.access(name, os.F_OK))
            }
        self._store.write_note(self._name, sections)
