"""Digests of files outside the store, remembered for as long as the file system vouches for them."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from ipubuild.core import globs, observed
from ipubuild.core.declare.inputs import Files, Sections
from ipubuild.core.errors import BuildError
from ipubuild.core.host import cores
from ipubuild.core.key.content import LocalFile, LocalFolder
from ipubuild.core.key.history import CHECKSUMS, FILES, SECTIONS, History
from ipubuild.core.key.work_tree import WorkTree
from ipubuild.core.observed import is_settled, stamp_of
from ipubuild.core.store.blob import Blob, Digest, digest_of
from ipubuild.core.store.records import canonical
from ipubuild.core.store.streams import file_digest, section_digests

T = TypeVar("T")
Search = tuple[Path, str, tuple[str, ...]]  # A folder, a pattern, and the patterns to leave out.


class SectionedFile(NamedTuple):
    path: Path
    stamp: str
    digests: dict[str, Digest]


class Hasher:
    def __init__(
        self, history: History, root: Path, generated: tuple[Path, ...], work_tree: WorkTree | None
    ) -> None:
        self.work_tree = work_tree
        self._history = history
        self._root = root
        self._generated = set(map(observed.resolved, generated))
        # All that it was asked for, as it last found them: what `watch:T` looks out for.
        self.stamps: dict[str, str | None] = {}
        self.matches: dict[Search, list[globs.Found]] = {}  # As it first found them.
        self.first_found: dict[tuple[str, str], object] = {}  # The content of each file of the project's.
        self.changed_meanwhile: set[str] = set()  # Those that it has since found otherwise.

    def file(self, path: Path) -> LocalFile:
        status, digest = self._read(FILES, path, file_digest)
        executable = status.st_mode & stat.S_IXUSR
        blob = Blob(digest, status.st_size, "executable" if executable else "bytes")
        return LocalFile(path, blob, stamp_of(status))

    def digest(self, name: str, status: os.stat_result) -> Digest:
        """Of the regular file that has this status."""
        return self._remembered(FILES, name, status, file_digest)

    def checksum(self, name: str, status: os.stat_result) -> str:
        """Of the regular file that has this status, as a wheel's RECORD gives it."""
        return self._remembered(CHECKSUMS, name, status, _checksum)

    def remember(self, path: Path, status: os.stat_result, digest: Digest) -> None:
        self._history.set(FILES, str(path), [stamp_of(status), digest])

    def folder(
        self, files: Files, reader: str, known: dict[Search, dict[str, LocalFile]] | None = None
    ) -> LocalFolder:
        """`known` has the files of each pattern that need not be looked for again, and gets the others'."""
        top, known = self._root / files.folder, {} if known is None else known
        found: dict[str, LocalFile] = {}
        for pattern in (*files.patterns, *files.optional):
            with observed.apart(repr((str(top), pattern, *files.exclude)), reader):
                if not known.get(search := (top, pattern, tuple(files.exclude))):
                    matching = self._matching(*search, is_optional=pattern in files.optional)
                    known[search] = {each.name: self.file(each.path) for each in matching if not each.real}
            found |= known[search]
        return LocalFolder(top, dict(sorted(found.items())))

    def sections(self, sections: Sections) -> dict[str, SectionedFile]:
        def digests_of(path: Path) -> dict[str, Digest]:
            return section_digests(path, sections.starts(path), cores())

        files, found = sections.files, {}
        for pattern in dict.fromkeys([*files.patterns, *files.optional]):
            for each in self._matching(self._root / files.folder, pattern, (), pattern in files.optional):
                if not each.real:
                    status, digests = self._read(SECTIONS + sections.name, each.path, digests_of)
                    found[each.name] = SectionedFile(each.path, stamp_of(status), digests)
        return found

    def tool(self, path: Path) -> tuple[Digest, list[LocalFile]]:
        """One digest for a file or a whole folder. A program may act on its real name, so that counts too."""
        files: list[LocalFile] = []

        def described(each: Path, is_file: bool) -> list[str]:
            real = observed.resolved(each).name if observed.is_link(each) else each.name
            if not is_file:  # An SDK's dangling links are no error.
                return [real, "folder" if observed.is_dir(each) else "other"]
            files.append(local := self.file(each))
            return [real, local.blob.digest, local.blob.kind]

        listing: object
        if observed.is_dir(path):
            inside = self._matching(path, ".")[1:]
            listing = {each.name: described(each.path, observed.is_file(each.path)) for each in inside}
        else:
            listing = described(path, is_file=True)
        return digest_of(canonical(listing)), files

    def links_into(self, folder: Path) -> dict[str, str]:
        """Returns the files of a folder that it has read through links, each with its real name there."""
        real_folder, inside = cache(os.path.realpath), f"{os.path.realpath(folder)}/"
        found = {}
        for _, name in list(self.first_found):
            parent, _, last = name.rpartition("/")
            real = os.path.realpath(name) if os.path.islink(name) else f"{real_folder(parent)}/{last}"  # noqa: PTH114
            if real.startswith(inside) and not name.startswith(f"{folder}/"):
                found[name] = real[len(inside) :]
        return found

    def has_changed(self, name: str) -> bool:
        """Whether a file that it has read is not as it was then."""
        with suppress(OSError):
            return name in self.changed_meanwhile or stamp_of(Path(name).stat()) != self.stamps[name]
        return True

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _read(self, section: str, path: Path, work_out: Callable[[Path], T]) -> tuple[os.stat_result, T]:
        name, found = str(path), None
        self.stamps[name] = ""
        try:
            status = observed.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise BuildError(f"{self.shown(path)} is not a file.")
            found = self._remembered(section, name, status, work_out)
            self._require_alike(path, lambda twin: twin.is_file() and work_out(twin) == found)
            return status, found
        except OSError as error:
            raise BuildError(f"Cannot read {self.shown(path)}: {error.strerror}.") from None
        finally:
            if (
                name.startswith(f"{self._root}/")
                and self.first_found.setdefault((section, name), found) != found
            ):
                self.changed_meanwhile.add(name)

    def _remembered(
        self, section: str, name: str, status: os.stat_result, work_out: Callable[[Path], T]
    ) -> T:
        self.stamps[name] = stamp = stamp_of(status)
        known_stamp, digest = self._history.get(section, name) or ("", "")
        if stamp != known_stamp:
            settled = is_settled(status)
            digest = work_out(path := Path(name))
            if settled and stamp_of(path.stat()) == stamp:
                self._history.set(section, name, [stamp, digest])
            else:
                observed.give_up()
        return cast(T, digest)

    def _matching(
        self, top: Path, pattern: str, exclude: tuple[str, ...] = (), is_optional: bool = False
    ) -> list[globs.Found]:
        def search(folder: Path) -> list[globs.Found]:
            return globs.matches_but(folder, pattern, self._generated, exclude)

        found: list[globs.Found] = []
        try:
            if not (found := search(top)) and not is_optional:
                but = ", apart from what is excluded" if exclude else ""
                raise BuildError(f"No file matches {self.shown(top / globs.unquoted(pattern))}{but}.")
            self._require_alike(top, lambda twin: _names(search(twin)) == _names(found))
            return found
        except OSError as error:
            raise BuildError(f"Cannot read {self.shown(Path(error.filename))}: {error.strerror}.") from None
        finally:
            self.matches.setdefault((top, pattern, exclude), found)

    def _require_alike(self, path: Path, is_alike: Callable[[Path], bool]) -> None:
        if (
            (tree := self.work_tree)
            and (twin := tree.twin(real := os.path.realpath(path))) != real
            and not is_alike(Path(twin))
        ):
            raise tree.refusal(real)


def _names(found: list[globs.Found]) -> set[str]:
    return {each.name for each in found}


def _checksum(path: Path) -> str:
    import base64
    import hashlib

    with path.open("rb") as file:
        return "sha256=" + base64.urlsafe_b64encode(
            hashlib.file_digest(file, "sha256").digest()
        ).decode().rstrip("=")
