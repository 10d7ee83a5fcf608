"""Digests of files outside the store, remembered for as long as the file system vouches for them."""

import glob
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from ipubuild.engine.content import LocalFile, LocalFolder
from ipubuild.engine.declare.inputs import Files
from ipubuild.engine.history import FILES, History
from ipubuild.errors import BuildError
from ipubuild.store.blob import Blob, Digest, digest_of
from ipubuild.store.records import canonical
from ipubuild.store.streams import file_digest

SECOND = 10**9


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {status.st_dev}"


def tick(status: os.stat_result) -> int:
    """For how many nanoseconds after a change another could leave the same times on the file."""
    return 2 * SECOND if status.st_ctime_ns % SECOND == 0 else SECOND // 20


class Hasher:
    def __init__(self, history: History, root: Path, generated: tuple[Path, ...]) -> None:
        self._history = history
        self._root = root
        self._generated = generated

    def file(self, path: Path) -> LocalFile:
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise BuildError(f"{self.shown(path)} is not a file.")
            stamp = stamp_of(status)
            known_stamp, digest = self._history.get(FILES, str(path)) or ("", Digest(""))
            if stamp != known_stamp:
                settled = time.time_ns() - status.st_ctime_ns > tick(status)
                digest = file_digest(path)
                if settled and stamp_of(path.stat()) == stamp:
                    self.remember(path, status, digest)
        except OSError as error:
            raise BuildError(f"Cannot read {self.shown(path)}: {error.strerror}.") from None
        executable = status.st_mode & stat.S_IXUSR
        return LocalFile(path, Blob(digest, status.st_size, "executable" if executable else "bytes"), stamp)

    def remember(self, path: Path, status: os.stat_result, digest: Digest) -> None:
        self._history.set(FILES, str(path), [stamp_of(status), digest])

    def folder(self, files: Files) -> LocalFolder:
        top = self._root / files.folder
        found: dict[str, Path] = {}
        for pattern in (*files.patterns, *files.optional):
            matches = self._matches(top, pattern)
            if not matches and pattern not in files.optional:
                raise BuildError(f"No file matches {self.shown(top / pattern)}.")
            for match in matches:
                found.update(self._walk(top / match, os.path.normpath(match)))
        return LocalFolder(top, {name: self.file(found[name]) for name in sorted(found)})

    def tool(self, path: Path) -> tuple[Digest, list[LocalFile]]:
        """One digest for a file or a whole folder. An SDK's dangling links are passed over."""
        if not path.is_dir():
            local = self.file(path)
            return local.blob.digest, [local]
        files = {name: self.file(file) for name, file in self._walk(path, ".") if file.is_file()}
        listing = {name: [local.blob.digest, local.blob.kind] for name, local in files.items()}
        return digest_of(canonical(listing)), list(files.values())

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _matches(self, top: Path, pattern: str) -> list[str]:
        """Wildcards pass over hidden names, and over what builds write unless the pattern starts there."""
        if (top / pattern).exists():
            return [pattern]
        unwanted = [folder for folder in self._generated if not (top / pattern).is_relative_to(folder)]
        matches = glob.glob(pattern, root_dir=top, recursive=True)  # noqa: PTH207
        return [name for name in matches if not any((top / name).is_relative_to(bad) for bad in unwanted)]

    def _walk(self, path: Path, name: str, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
        """Follows links, but not round a loop."""
        if not path.is_dir():
            yield name, path
        elif (real := path.resolve()) not in above:
            for child in sorted(path.iterdir()):
                if child not in self._generated:
                    inner = child.name if name == "." else f"{name}/{child.name}"
                    yield from self._walk(child, inner, (*above, real))
