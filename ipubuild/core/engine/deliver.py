"""Keeps `build/T/` equal to a target's outputs, copying only the files that differ.

`build/.T.delivered` lists what builds wrote there. Anything else that is in the way is moved aside.
"""

import json
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import count, starmap
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.declare.target import Target
from ipubuild.core.files import is_inside
from ipubuild.core.key.content import FileContent, blob_of, files_of, parents_of, write_file
from ipubuild.core.key.resolver import Results, Workspace, resolve
from ipubuild.core.observed import tick
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blob import Blob, digest_of
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.disk import remove
from ipubuild.core.store.streams import file_digest, uncache

STALE = "missing or different"
_FOLDER = "folder"

# A mark tells one content from another: a file's digest, "link" and a digest, or "folder".
# A name has several while it is being replaced, since the build may be killed before or after that.
Marks = dict[str, list[str]]
Digester = Callable[[str, os.stat_result], str]


class Delivery:
    def __init__(self, target: Target, workspace: Workspace, results: Results) -> None:
        self.folder = workspace.root / "build" / target.name
        self._files = files_of(resolve(target.outputs, workspace, results).inputs)
        self._hasher = workspace.hasher
        self._staging = self.folder.with_name(f".{target.name}.staging")

    def stale(self) -> dict[str, FileContent]:
        return {name: entry for name, entry in self._files.items() if not self._is_current(name, entry)}

    def is_current(self) -> bool:
        return self._is_listed() and not self.stale()

    def update(self, cache: Cache, locks: Locks, warn: Callable[[str], None]) -> list[str]:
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
                    uncache(self.folder / name)
                    write_file(entry, self._staging / "files" / name, cache.store.blobs, download)
                self._install(stale, _Aside(self.folder, warn))
            finally:
                remove(self._staging)
        if observed.notes() and not (self._is_listed() and all(starmap(self._is_current, stale.items()))):
            observed.give_up()
        return list(stale)

    def _is_listed(self) -> bool:
        """Whether the last delivery was of these files, and came to its end."""
        if _mode(self._staging):
            return False
        try:
            return _read_listing(self.folder) == self._list_of_files
        except OSError:
            return not self._files

    @cached_property
    def _list_of_files(self) -> bytes:
        return _encoded(self._marks())

    def _install(self, stale: dict[str, FileContent], aside: "_Aside") -> None:
        """Lists each file before it arrives and until it has gone, so that none ever seems the user's."""
        old, new = _delivered(self.folder, self._hasher.digest), self._marks()
        both = {name: sorted({*old.get(name, ()), *new.get(name, ())}) for name in old | new}
        self._list(both)
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            aside.take(self.folder)
        folders = {parent for name in both for parent in parents_of(name)}
        for name in sorted(old.keys() - new.keys(), reverse=True):
            mark = _mark_at(self.folder, name, self._hasher.digest)
            if mark in old[name]:
                _discard(self.folder / name, mark)
            elif mark and not (mark == _FOLDER and name in folders):
                aside.take(self.folder / name)
            _prune(self.folder, name)
        for name, entry in stale.items():
            self._make_way(name, both[name], aside)
            self._move(name, entry)
        for name, entry in self._files.items():
            if blob_of(entry).kind == "folder":  # It may have gone with the last file that it held.
                (self.folder / name).mkdir(parents=True, exist_ok=True)
        self._list(new)

    def _marks(self) -> Marks:
        return {name: [_mark_of(blob_of(entry))] for name, entry in self._files.items()}

    def _list(self, marks: Marks) -> None:
        (self._staging / "list").write_bytes(_encoded(marks))
        (self._staging / "list").replace(_listing(self.folder))

    def _is_current(self, name: str, entry: FileContent) -> bool:
        path, wanted = f"{self.folder}/{name}", blob_of(entry)
        if _is_behind_link(self.folder, name):
            return False
        try:
            status = observed.delivered(path)
        except OSError:  # If it is no mere absence, writing the file will say so.
            return False
        if stat.S_ISLNK(status.st_mode):
            return wanted.kind == "link" and digest_of(os.fsencode(Path(path).readlink())) == wanted.digest
        if wanted.kind in ("link", "folder"):
            return wanted.kind == "folder" and stat.S_ISDIR(status.st_mode)
        return (
            stat.S_ISREG(status.st_mode)
            and status.st_size == wanted.size
            and bool(status.st_mode & stat.S_IXUSR) == (wanted.kind == "executable")
            and os.access(path, os.R_OK)
            and self._hasher.digest(path, status) == wanted.digest
        )

    def _make_way(self, name: str, marks: list[str], aside: "_Aside") -> None:
        """Leaves nothing at an output's path, or else a file or link that one rename will replace."""
        path, is_folder = self.folder / name, blob_of(self._files[name]).kind == "folder"
        for parent in _parents(self.folder, name):
            if parent.is_symlink() or (parent.exists() and not parent.is_dir()):
                aside.take(parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (mark := _mark_at(self.folder, name, self._hasher.digest)):
            return
        is_one_step = mark != _FOLDER and not is_folder
        if mark not in marks or _holds_anything(path, mark):
            aside.take(path, may_stay=is_one_step)
        elif not is_one_step:
            _discard(path, mark)

    def _move(self, name: str, entry: FileContent) -> None:
        source, path = self._staging / "files" / name, self.folder / name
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


class _Aside:
    """Moves the user's files to a new numbered folder in `build/.T.aside/`, under the same names."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._place: Path | None = None

    def take(self, path: Path, *, may_stay: bool = False) -> None:
        """With `may_stay` the old path remains as a hard link, so that a reader never finds it missing."""
        name = path.name if path == self._folder else path.relative_to(self._folder)
        if not self._place or os.path.lexists(self._place / name):
            top = self._folder.with_name(f".{self._folder.name}.aside")
            self._place = next(top / str(at) for at in count(1) if not os.path.lexists(top / str(at)))
            self._place.mkdir(parents=True)
        (kept := self._place / name).parent.mkdir(parents=True, exist_ok=True)
        if may_stay:
            with suppress(OSError):  # Not every file system has hard links.
                os.link(path, kept, follow_symlinks=False)
        if not os.path.lexists(kept):
            path.rename(kept)
        old, new = (each.relative_to(self._folder.parent.parent) for each in (path, kept))
        self._warn(f"{old} is not what a build wrote there, so it was moved to {new}")


def clean(folder: Path, dry_run: bool) -> list[str]:
    """Removes the files that are still as builds delivered them, and returns their names."""

    def digest(path: str, _: os.stat_result) -> str:
        return file_digest(Path(path))

    delivered, names = _delivered(folder, digest), []
    for name in sorted(delivered, reverse=True):
        mark = _mark_at(folder, name, digest)
        if mark in delivered[name] and not _holds_anything(folder / name, mark):
            names.append(name)
            if not dry_run:
                _discard(folder / name, mark)
        if not dry_run:
            _prune(folder, name)
    if not dry_run:
        remove(_listing(folder))
        with suppress(OSError):
            folder.rmdir()
    return names[::-1]


def _listing(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.delivered")


def _read_listing(folder: Path) -> bytes:
    if not stat.S_ISREG(_mode(listing := _listing(folder))):
        raise FileNotFoundError
    return listing.read_bytes()


def _encoded(marks: Marks) -> bytes:
    """Earlier releases read only `files`."""
    names = sorted(marks)
    return json.dumps({"version": 1, "files": names, "digests": [marks[name] for name in names]}).encode()


def _delivered(folder: Path, digest: Digester) -> Marks:
    try:
        listing = json.loads(_read_listing(folder))
        if "digests" not in listing:
            return {name: _presumed(folder, name, digest) for name in listing["files"] if is_inside(name)}
        pairs = zip(listing["files"], listing["digests"], strict=True)
        return {name: list(map(str, marks)) for name, marks in pairs if is_inside(name)}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _presumed(folder: Path, name: str, digest: Digester) -> list[str]:
    """An earlier release listed no digests. What it wrote is no newer than its list, or is dated back."""
    with suppress(OSError):
        status, listed = (folder / name).lstat(), _listing(folder).stat().st_mtime_ns
        is_dated_back = status.st_ctime_ns - status.st_mtime_ns > tick(status) // 2
        if status.st_mtime_ns <= listed or is_dated_back or stat.S_ISDIR(status.st_mode):
            return [mark] if (mark := _mark_at(folder, name, digest)) else []
    return []


def _mark_of(blob: Blob) -> str:
    if blob.kind == "link":
        return f"link {blob.digest}"
    return _FOLDER if blob.kind == "folder" else blob.digest


def _mark_at(folder: Path, name: str, digest: Digester) -> str:
    """Returns the mark of what is there now. It is empty if nothing is, or if it is behind a link."""
    if _is_behind_link(folder, name) or not os.path.lexists(path := folder / name):
        return ""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"link {digest_of(os.fsencode(path.readlink()))}"
        if stat.S_ISDIR(status.st_mode):
            return _FOLDER
        if stat.S_ISREG(status.st_mode):
            return digest(str(path), status)
    return "unreadable"


def _parents(folder: Path, name: str) -> list[Path]:
    return [folder / parent for parent in parents_of(name)][::-1]


def _is_behind_link(folder: Path, name: str) -> bool:
    return any(stat.S_ISLNK(_mode(f"{folder}/{parent}")) for parent in parents_of(name))


def _mode(path: Path | str) -> int:
    return observed.mode(observed.delivered, path)


def _holds_anything(path: Path, mark: str) -> bool:
    return mark == _FOLDER and any(path.iterdir())


def _discard(path: Path, mark: str) -> None:
    """Removes a file, a link or an empty folder."""
    with suppress(OSError):
        path.rmdir() if mark == _FOLDER else path.unlink()
        observed.forget("delivered", path)


def _prune(folder: Path, name: str) -> None:
    """Removes the folders above a name that are now empty."""
    for parent in parents_of(name):
        if not _is_behind_link(folder, parent):
            _discard(folder / parent, _FOLDER)
