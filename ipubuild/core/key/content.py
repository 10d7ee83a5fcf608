"""Inputs once their content is known, and how files and folders are copied out of the store."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from blake3 import blake3

from ipubuild.core.declare.inputs import Function
from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.store.blob import Blob, Digest, Tree, inline_blob
from ipubuild.core.store.blobs import Blobs
from ipubuild.core.store.streams import LARGE, file_chunks, file_digest, read_ahead, reflink

_NO_NAMES = frozenset(["", ".", ".."])


@dataclass(frozen=True)
class LocalFile:
    """A file outside the store. `stamp` is what the file system said of it when it was hashed."""

    path: Path
    blob: Blob
    stamp: str


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    files: dict[str, LocalFile]


@dataclass(frozen=True)
class Given:
    """A literal, an unkeyed value, or the path of a tool."""

    value: Any


class SourceFile(NamedTuple):
    """The file of a first-party module, with the digest of the very bytes that were fingerprinted."""

    path: Path
    digest: Digest
    fingerprint: str


Resolved: TypeAlias = (
    "Blob | LocalFile | LocalFolder | Given | Function | Mapping[str, Resolved] | Sequence[Resolved]"
)
FileContent = Blob | LocalFile


def blob_of(entry: FileContent) -> Blob:
    return entry if isinstance(entry, Blob) else entry.blob


def select(tree: Tree, path: Sequence[str], stage: str) -> Tree:
    for name in path:
        if isinstance(tree, Blob):
            raise BuildError(f"{stage} has one output, so none is named {name!r}. Does it need split=True?")
        if name in tree:
            tree = tree[name]
        elif below := {inner[len(name) + 1 :]: tree[inner] for inner in tree if inner.startswith(f"{name}/")}:
            tree = below
        else:
            raise BuildError(f"{stage} has no output {name!r}. {suggestion(name, tree)}")
    return tree


def files_of(folder: Resolved) -> dict[str, FileContent]:
    """Flattens nested folders. No name can lead out of the folder, whoever wrote the record."""
    files = by_name(_entries(folder, ""))
    for name in files:
        if name in ("", "."):
            raise BuildError("A single file needs a name: give {name: stage} in place of the stage.")
        if "\0" in name or not _NO_NAMES.isdisjoint(name.split("/")):
            raise BuildError(f"{name!r} is not a plain path inside a folder.")
        if not files.keys().isdisjoint(parents_of(name)):
            raise BuildError(f"{name} is inside something that is not a folder.")
    return files


def parents_of(name: str) -> Iterator[str]:
    """As pathlib's, at a tenth of the cost."""
    while name := name.rpartition("/")[0]:
        yield name


def by_name(entries: Iterable[tuple[str, FileContent]]) -> dict[str, FileContent]:
    """A name may come twice, if it is the same file."""
    files: dict[str, FileContent] = {}
    for name, entry in entries:
        if files.setdefault(name, entry) != entry:
            raise BuildError(f"Two different files are named {name}.")
    return files


def _entries(value: Resolved, name: str) -> Iterator[tuple[str, FileContent]]:
    if isinstance(value, Blob | LocalFile):
        yield name, value
    elif isinstance(value, LocalFolder | Mapping):
        for inner, child in (value.files if isinstance(value, LocalFolder) else value).items():
            yield from _entries(child, f"{name}/{inner}" if name else inner)
    elif isinstance(value, Given) and isinstance(value.value, bytes):
        yield name, inline_blob(value.value)
    elif value != Given({}):
        raise BuildError(f"{name or 'The input'} is not a file or a folder.")


def chunks_of(entry: FileContent, blobs: Blobs) -> Iterator[bytes]:
    """Streams the bytes that were keyed, and raises at the end if they were anything else."""
    if isinstance(entry, Blob):
        yield from blobs.chunks(entry)
        return
    hasher = blake3()
    for chunk in file_chunks(entry.path):
        hasher.update(chunk)
        yield chunk
    if hasher.hexdigest() != entry.blob.digest:
        raise BuildError(f"{entry.path} changed during the build. Build again.")


def write_file(entry: FileContent, path: Path, blobs: Blobs, arriving: Iterable[bytes] | None = None) -> None:
    """Makes a copy or a reflink, never a hard link, so that nothing done to it can reach the store."""
    blob = blob_of(entry)
    chunks = blobs.chunks(blob, arriving) if arriving else chunks_of(entry, blobs)
    if not os.access(os.path.dirname(path), os.F_OK):  # noqa: PTH120
        path.parent.mkdir(parents=True, exist_ok=True)
    if blob.kind == "folder":
        path.mkdir()
    elif blob.kind == "link":
        path.symlink_to(os.fsdecode(b"".join(chunks)))
    else:
        mode = 0o777 if blob.kind == "executable" else 0o666
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if blob.size <= LARGE or arriving:  # A download has threads enough.
                file.writelines(chunks)
                return
            source = entry.path if isinstance(entry, LocalFile) else blobs.path(blob.digest)
            if reflink(source, file):
                if file_digest(path) == blob.digest:
                    return
                file.truncate(0)  # The plain copy will meet the same fault, and report it.
            file.writelines(read_ahead(chunks))


def date_alike(top: Path, nanoseconds: int) -> None:
    """Gives a folder and all that it holds one time."""
    for folder, folders, files in os.walk(top):
        for name in (*folders, *files):
            os.utime(f"{folder}/{name}", ns=(nanoseconds, nanoseconds), follow_symlinks=False)
    os.utime(top, ns=(nanoseconds, nanoseconds))


def write_folder(folder: Resolved, path: Path, blobs: Blobs) -> None:
    path.mkdir(exist_ok=True)
    for name, entry in files_of(folder).items():
        write_file(entry, path / name, blobs)
