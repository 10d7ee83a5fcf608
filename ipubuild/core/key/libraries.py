"""Identifies installed distributions. importlib.metadata would take longer than a whole no-op build."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ipubuild.core import observed
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.key.content import LocalFile
from ipubuild.core.key.hashing import Hasher
from ipubuild.core.key.history import LIBRARIES, SITES, History
from ipubuild.core.key.labels import shown
from ipubuild.core.observed import is_settled, stamp_of
from ipubuild.core.store.blob import digest_of

# What an installer writes for itself, or with the paths of this machine in it.
_LOCAL = re.compile(r'"?(\.\./|/|bin/|__editable__|[^/]*\.dist-info/|[^/]*\.pth,)|.*\.pyc"?,')
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", re.MULTILINE)
# A wheel that was compiled for an index. A local build's platform is plain `linux`.
_PUBLISHED = re.compile(r"^Tag: cp3\d+-(?:cp3\d+|abi3)-(manylinux|musllinux|macosx)", re.MULTILINE)


class Installation(NamedTuple):
    record: LocalFile
    identity: str
    requirements: list[str]
    release: str  # An identity that its wheels for other Pythons have too.


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


class Libraries:
    """It looks at each once, so stages see the same libraries until a task may have changed them."""

    def __init__(self, history: History, hasher: Hasher) -> None:
        self._history, self._hasher = history, hasher
        self._installations: dict[str, list[Installation]] = {}
        self._closures: dict[tuple[str, ...], dict[str, str]] = {}
        self._contents: dict[str, tuple[set[str], str]] = {}

    def identity(self, name: str, any_python: bool = False) -> str:
        """Its version, and a digest of the files that its installer listed."""
        found = (each.release if any_python else each.identity for each in self._installed(name))
        return ", ".join(found) or "absent"

    def answer(self, name: str, any_python: bool) -> str:
        """Stands for what importlib.metadata says of one distribution, or for "*" of them all."""
        if name != "*":
            return self.identity(normalised(name), any_python)
        return shown({each: self.identity(each, any_python) for each in sorted(self._folders)}, limit=0)

    def with_requirements(self, names: Iterable[str]) -> dict[str, str]:
        """The identities of these, and of all that they require and that is installed."""
        if (names := tuple(names)) not in self._closures:
            found = list(map(normalised, names))
            for given, name in zip(names, found, strict=True):
                if name not in self._folders:
                    hint = suggestion(given, self._folders)
                    raise BuildError(f"The library {given!r} is not installed. {hint}")
            for name in found:
                required = {each for library in self._installed(name) for each in library.requirements}
                found += sorted(required.intersection(self._folders).difference(found))
            self._closures[names] = {name: self.identity(name) for name in found}
        return self._closures[names]

    def edits(self, name: str) -> str:
        """Returns words to add to its identity, if any of its files is not as its installer left it."""
        return self._content(name)[1]

    def covering(self, path: str, is_file: bool) -> list[str]:
        """Returns the libraries whose identities and edits stand for what is at a real path."""
        for site, real in self._real_sites:
            if path.startswith(real) and (top := re.match(r"\w+", path[len(real) :])):
                owners = self.owners.get(f"{site}/{top[0]}", [])
                if is_file and ".dist-info/" not in path:
                    owners = [name for name in owners if path in self._content(name)[0]]
                if owners:
                    return owners
        return []

    def changed(self, manifest: Iterable[str]) -> list[str]:
        """The libraries in a key that have been installed again since the build first saw them."""
        names = [name.removeprefix("library ") for name in manifest if name.startswith("library ")]
        records = [(name, each.record) for name in names for each in self._installed(name)]
        return [
            f"The library {name}"
            for name, record in records
            if not record.path.exists() or stamp_of(record.path.stat()) != record.stamp
        ]

    @cached_property
    def owners(self) -> dict[str, list[str]]:
        """Libraries, by the path of a top-level file or folder of theirs, up to its first dot or dash."""
        owners = defaultdict(list)
        for site, installed in self._sites.items():
            for folder, tops in installed.items():
                for top in tops:
                    owners[f"{site}/{top}"].append(_name(folder))
        return dict(owners)

    @cached_property
    def _real_sites(self) -> list[tuple[Path, str]]:
        return [(site, f"{observed.real(site)}/") for site, installed in self._sites.items() if installed]

    def _content(self, name: str) -> tuple[set[str], str]:
        """Only a file that is newer than the RECORD, or has another size, is read to see if it differs."""
        if name not in self._contents:
            import csv

            files, edited = set[str](), dict[str, str]()
            for record in (each.record.path for each in self._installed(name) if each.record.path.exists()):
                site, installed = observed.real(record.parent.parent), observed.stat(record).st_mtime_ns
                lines = (line for line in _text(record).splitlines() if not _LOCAL.match(line))
                for file, checksum, size in (row for row in csv.reader(lines) if len(row) == 3):
                    files.add(path := f"{site}/{file}")
                    found = "absent"
                    with suppress(OSError):
                        status = observed.stat(path)
                        is_untouched = status.st_mtime_ns <= installed and str(status.st_size) == size
                        found = checksum if is_untouched else self._hasher.checksum(path, status)
                    edited |= {file: found} if found != checksum else {}
            self._contents[name] = files, f", edited {shown(edited, limit=0)[:17]}" if edited else ""
        return self._contents[name]

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for site, installed in self._sites.items():
            for folder in installed:
                folders[_name(folder)].append(f"{site}/{folder}")
        return dict(folders)

    @cached_property
    def _sites(self) -> dict[Path, dict[str, list[str]]]:
        """For each folder of Python's path, the top-level names that each `.dist-info` there lists."""
        sites: dict[Path, dict[str, list[str]]] = {}
        for folder in (Path(entry).absolute() for entry in sys.path):
            if observed.names(folder, "*.dist-info"):
                status = folder.stat()
                known_stamp, installed = self._history.get(SITES, str(folder)) or (None, {})
                if stamp_of(status) != known_stamp:
                    can_remember = is_settled(status)
                    if (installed := _distributions(folder)) and can_remember:
                        self._history.set(SITES, str(folder), [stamp_of(status), installed])
                sites[folder] = installed
        return sites

    def _installed(self, name: str) -> list[Installation]:
        if name not in self._installations:
            found = [self._read(Path(folder)) for folder in self._folders.get(name, ())]
            self._installations.setdefault(name, found)
        return self._installations[name]

    def _read(self, folder: Path) -> Installation:
        record = self._hasher.file(folder / "RECORD")
        known = self._history.get(LIBRARIES, str(folder))
        if not known or known[0] != record.blob.digest:
            files = sorted(line for line in _text(record.path).splitlines() if not _LOCAL.match(line))
            version = folder.stem.partition("-")[2]
            identity = f"{version} #{digest_of(ascii(files).encode())[:16]}"
            requirements = _REQUIREMENT.findall(_text(folder / "METADATA").partition("\n\n")[0])
            published = not observed.exists(folder / "direct_url.json") and _PUBLISHED.search(
                _text(folder / "WHEEL")
            )
            release = f"{version} {published[1]} {os.uname().machine}" if published else identity
            known = [record.blob.digest, identity, list(map(normalised, requirements)), release]
            self._history.set(LIBRARIES, str(folder), known)
        return Installation(record, *known[1:])


def _name(folder: str) -> str:
    return normalised(folder.partition("-")[0])


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if observed.exists(path) else ""


def _distributions(site: Path) -> dict[str, list[str]]:
    installed = {}
    for record in sorted(site.glob("*.dist-info/RECORD")):
        tops = set(re.findall(r"\n(\w+)", "\n" + _text(record)))  # Quicker than ^.
        installed[record.parent.name] = sorted(tops - {"__pycache__"})
    return installed
