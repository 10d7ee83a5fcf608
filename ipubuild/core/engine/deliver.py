"""Keeps `build/T/` equal to a target's outputs, copying only the files that differ."""

import json
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from ipubuild.core.declare.target import Target
from ipubuild.core.files import is_inside, read_file
from ipubuild.core.key.content import FileContent, blob_of, files_of, parents_of, write_file
from ipubuild.core.key.hashing import tick
from ipubuild.core.key.resolver import Results, Workspace, resolve
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blob import Blob, digest_of
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.disk import remove

STALE = "missing or different"


class Delivery:
    def __init__(self, target: Target, workspace: Workspace, results: Results) -> None:
        self.folder = workspace.root / "build" / target.name
        self._files = files_of(resolve(target.outputs, workspace, results).inputs)
        self._hasher = workspace.hasher
        self._staging = self.folder.with_name(f".{target.name}.staging")

    def stale(self) -> dict[str, FileContent]:
        return {name: entry for name, entry in self._files.items() if not self._is_current(name, entry)}

    def is_current(self) -> bool:
        is_listed = _delivered(self.folder) == sorted(self._files)
        return is_listed and not self._staging.exists() and not self.stale()

    def update(self, cache: Cache, locks: Locks) -> list[str]:
        """Nothing in the folder changes until every new file is complete and checked."""
        waiter = f"build/{self.folder.name}/"
        with locks.in_store(f"deliver {self.folder}", waiter, "another build, which is writing it"):
            remove(self._staging)
            try:
                self._staging.mkdir(parents=True)
                stale = self.stale()
                arriving = cache.arriving([entry for entry in stale.values() if isinstance(entry, Blob)])
                for name, entry in stale.items():
                    download = arriving.pop(blob_of(entry), None)
                    write_file(entry, self._staging / "files" / name, cache.store.blobs, download)
                (self._staging / "list").write_text(json.dumps({"version": 1, "files": sorted(self._files)}))
                # Other files there are not ours to remove.
                for name in _delivered(self.folder):
                    if name not in self._files:
                        _clear(self.folder, name)
                (self._staging / "list").replace(_listing(self.folder))
                for name, entry in stale.items():
                    self._move(name, entry)
                for name, entry in self._files.items():
                    if blob_of(entry).kind == "folder":  # It may have gone with the last file that it held.
                        (self.folder / name).mkdir(parents=True, exist_ok=True)
            finally:
                remove(self._staging)
        return list(stale)

    def _is_current(self, name: str, entry: FileContent) -> bool:
        path, wanted = self.folder / name, blob_of(entry)
        if any(parent.is_symlink() for parent in _parents(self.folder, name)):
            return False
        try:
            status = path.lstat()
        except OSError:  # If it is no mere absence, writing the file will say so.
            return False
        if stat.S_ISLNK(status.st_mode):
            return wanted.kind == "link" and digest_of(os.fsencode(path.readlink())) == wanted.digest
        if wanted.kind in ("link", "folder"):
            return wanted.kind == "folder" and stat.S_ISDIR(status.st_mode)
        return (
            stat.S_ISREG(status.st_mode)
            and status.st_size == wanted.size
            and bool(status.st_mode & stat.S_IXUSR) == (wanted.kind == "executable")
            and os.access(path, os.R_OK)
            and self._hasher.digest(str(path), status) == wanted.digest
        )

    def _move(self, name: str, entry: FileContent) -> None:
        source, path = self._staging / "files" / name, self.folder / name
        for parent in _parents(self.folder, name):
            if parent.is_symlink() or not parent.is_dir():
                remove(parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or source.is_dir():
            remove(path)
        if blob_of(entry).kind in ("link", "folder"):
            source.replace(path)
            return
        # Dated a tick back, any later write must move its mtime, so its digest can be remembered at once.
        earlier = time.time_ns() - tick(source.stat())
        os.utime(source, ns=(earlier, earlier))
        before = source.stat()
        source.replace(path)
        after = path.stat()
        if (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
            self._hasher.remember(path, after, blob_of(entry).digest)


def clean(folder: Path, dry_run: bool) -> list[str]:
    """Removes the files that builds delivered, and returns their names."""
    names = [name for name in _delivered(folder) if os.path.lexists(folder / name)]
    if not dry_run:
        for name in names:
            _clear(folder, name)
        remove(_listing(folder))
        with suppress(OSError):
            folder.rmdir()
    return names


def _listing(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.delivered")


def _delivered(folder: Path) -> list[str]:
    try:
        return [name for name in json.loads(read_file(_listing(folder)))["files"] if is_inside(name)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _parents(folder: Path, name: str) -> list[Path]:
    return [folder / parent for parent in parents_of(name)][::-1]


def _clear(folder: Path, name: str) -> None:
    if not any(parent.is_symlink() for parent in _parents(folder, name)):
        with suppress(OSError):
            (folder / name).rmdir()
        with suppress(OSError):
            (folder / name).unlink()
        with suppress(OSError):
            for parent in reversed(_parents(folder, name)):
                parent.rmdir()
