"""Versions of installed distributions. importlib.metadata would take longer than a whole no-op build."""

import re
import sys
from functools import cached_property
from pathlib import Path

from ipubuild.engine.history import SITES, History
from ipubuild.engine.key.hashing import stamp_of
from ipubuild.errors import BuildError, suggestion


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


class Libraries:
    def __init__(self, history: History) -> None:
        self._history = history

    def version(self, name: str) -> str:
        sites = reversed(self._sites.values())
        versions = {library: version for site in sites for library, (version, _) in site.items()}
        if normalised(name) not in versions:
            raise BuildError(f"The library {name!r} is not installed. {suggestion(name, versions)}")
        return versions[normalised(name)]

    def providing(self, top: str, location: Path) -> dict[str, str]:
        """The distributions that installed a top-level module, found at `location`, with their versions."""
        site = self._sites.get(location.parent, {})
        return {library: version for library, (version, tops) in site.items() if top in tops}

    @cached_property
    def _sites(self) -> dict[Path, dict[str, tuple[str, list[str]]]]:
        sites: dict[Path, dict[str, tuple[str, list[str]]]] = {}
        for folder in map(Path, sys.path):
            if folder.is_dir():
                stamp = stamp_of(folder.stat())
                known_stamp, installed = self._history.get(SITES, str(folder)) or (None, {})
                if stamp != known_stamp and (installed := _installed(folder)):
                    self._history.set(SITES, str(folder), [stamp, installed])
                sites[folder] = installed
        return sites


def _installed(folder: Path) -> dict[str, tuple[str, list[str]]]:
    installed = {}
    for record in folder.glob("*.dist-info/RECORD"):
        name, _, version = record.parent.stem.partition("-")
        tops = set(re.findall(r"\n(\w+)", "\n" + record.read_text(encoding="utf-8")))  # Quicker than ^.
        installed[normalised(name)] = (version, sorted(tops))
    return installed
