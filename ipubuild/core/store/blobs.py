"""Blob files: raw, compressed (`.zst`), or a list of other blobs (`.parts`). Every read checks the digest."""

import json
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path

from blake3 import blake3

from ipubuild.core.store.blob import INLINE_LIMIT, Blob, Digest, Kind, checked_digest, inline_blob
from ipubuild.core.store.disk import unique_name
from ipubuild.core.store.lease import Lease
from ipubuild.core.store.streams import CHUNK, LARGE, file_chunks, gathered, read_ahead, synced_digest

CANNOT_WRITE = "Cannot write to the store"
FORMS = ("", ".zst", ".parts")
WORTH_COMPRESSING = 0.6  # FP8 weights shrink to 0.8, which does not repay the time on a local disk.


class MissingBlob(Exception):
    """These blobs were evicted, or were damaged and have now been dropped."""

    def __init__(self, *digests: Digest) -> None:
        super().__init__(*digests)
        self.digests = digests


class Blobs:
    def __init__(self, lease: Lease, disposable: Sequence[Path] = ()) -> None:
        """The `disposable` folders go when their stage ends, so the store may take files from them."""
        self.lease, self._disposable = lease, disposable
        self.disk = lease.disk
        self.root = lease.disk.root / "blobs"

    def put(self, data: bytes, kind: Kind = "bytes") -> Blob:
        view = memoryview(data)
        return self.put_chunks((view[at : at + CHUNK] for at in range(0, len(data), CHUNK)), kind)

    def put_chunks(self, chunks: Iterable[bytes | memoryview], kind: Kind = "bytes") -> Blob:
        """Stores a stream. A copy that is already there is replaced, as it may be damaged."""
        rest = iter(chunks)
        head = b""
        while len(head) <= INLINE_LIMIT:
            if (chunk := next(rest, None)) is None:
                return inline_blob(head, kind)
            head += chunk

        import zstandard

        compressor = zstandard.ZstdCompressor(level=1)
        compress = _is_compressible(head)
        hasher, size = blake3(), 0
        with self.disk.aside(self.lease.folder) as (file, temporary):
            with compressor.stream_writer(file, closefd=False) if compress else nullcontext(file) as sink:
                for chunk in chain([head], rest):
                    hasher.update(chunk)
                    size += len(chunk)
                    sink.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            blob = Blob(Digest(hasher.hexdigest()), size, kind)
            temporary.replace(self._claim(blob.digest, ".zst" if compress else ""))
        return blob

    def put_file(self, path: Path, kind: Kind) -> Blob:
        """Copies a file, unless it can be adopted."""
        if kind == "bytes" and self.can_adopt(path):
            with suppress(OSError):  # Not every file system has hard links.
                (link := self.lease.folder / unique_name()).hardlink_to(path.resolve())
                os.chown(link, -1, self.lease.folder.stat().st_gid)  # A team's store may have a group.
                link.chmod(self.disk.file_mode)
                blob = Blob(synced_digest(link), link.stat().st_size)
                link.replace(self._claim(blob.digest, ""))
                return blob
        return self.put_chunks(file_chunks(path), kind)

    def can_adopt(self, path: Path) -> bool:
        """Whether it is large, would be stored raw, and has one name, which goes with a stage's folder."""
        status = path.stat()
        return (
            status.st_size > LARGE
            and stat.S_ISREG(status.st_mode)
            and not status.st_mode & stat.S_IXUSR
            and status.st_nlink == 1
            and status.st_dev == self.lease.folder.stat().st_dev
            and any(map(path.resolve().is_relative_to, self._disposable))
            and not _is_compressible(next(file_chunks(path), b""))
        )

    def put_download(self, digest: Digest, data: bytes, form: str = ".zst") -> None:
        """Keeps a chunk that is checked and leased. What a power cut damages can be fetched again."""
        self.disk.write(self.path(digest, form), data, self.lease.folder, durable=False)

    def join(self, parts: Sequence[Blob], kind: Kind = "bytes") -> Blob:
        """A blob that is its parts end to end, and takes no room of its own."""
        size = sum(part.size for part in parts)
        if size <= INLINE_LIMIT:
            return inline_blob(b"".join(self.read(part) for part in parts), kind)
        if len(filled := [part for part in parts if part.size]) == 1:
            return Blob(filled[0].digest, size, kind)
        hasher = blake3()
        for chunk in read_ahead(chain.from_iterable(map(self.chunks, filled))):
            hasher.update(chunk)
        blob = Blob(Digest(hasher.hexdigest()), size, kind)
        self.put_parts(blob.digest, filled)
        return blob

    def put_parts(self, digest: Digest, parts: Sequence[Blob], *, durable: bool = True) -> None:
        """Notes that `digest` is these parts end to end. Reading it checks the claim."""
        self.lease.hold(part.digest for part in parts)
        for part in parts:
            if part.inline is not None:
                self.disk.write(self._claim(part.digest, ""), part.inline, self.lease.folder)
        listing = json.dumps([[part.digest, part.size] for part in parts]).encode()
        self.disk.write(self._claim(digest, ".parts"), listing, self.lease.folder, durable=durable)

    def parts(self, digest: Digest) -> list[Blob]:
        """What a blob is made of: nothing, unless it is stored as parts."""
        try:
            listing = json.loads(self.path(digest, ".parts").read_bytes())
            return [Blob(checked_digest(part), int(size)) for part, size in listing]
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def is_whole_file(self, digest: Digest) -> bool:
        return any(self.path(digest, form).exists() for form in ("", ".zst"))

    def has(self, blob: Blob) -> bool:
        """Whether its files are all there. Only reading them finds damage."""
        if blob.inline is not None or self.is_whole_file(blob.digest):
            return True
        parts = self.parts(blob.digest)
        return bool(parts) and all(part.size < blob.size and self.has(part) for part in parts)

    def read(self, blob: Blob) -> bytes:
        return gathered(self.chunks(blob))

    def chunks(self, blob: Blob, arriving: Iterable[bytes] | None = None) -> Iterator[bytes]:
        """Streams a blob, or its download. Trust none of it until that has ended without MissingBlob."""
        if blob.inline is not None:
            yield blob.inline
            return
        hasher = blake3()
        for chunk in arriving or self._unchecked(blob):
            hasher.update(chunk)
            yield chunk
        if hasher.hexdigest() != blob.digest:
            # Drop a damaged part in preference to the list, which can then be used again.
            if all([self.is_sound(part) for part in self.parts(blob.digest) if part.size < blob.size]):  # noqa: C419
                self.drop(blob.digest)
            raise MissingBlob(blob.digest)

    def is_sound(self, blob: Blob) -> bool:
        """Reads a blob through, and drops it if it is damaged."""
        try:
            for _ in self.chunks(blob):
                pass
        except MissingBlob:
            return False
        return True

    def drop(self, digest: Digest) -> None:
        for form in FORMS:
            self.path(digest, form).unlink(missing_ok=True)

    def path(self, digest: Digest, form: str = "") -> Path:
        return self.root.joinpath(digest[:2], digest + form)

    def _claim(self, digest: Digest, form: str) -> Path:
        """Where to put a fresh copy, once it is safe from collection and no other form can shadow it."""
        self.lease.hold([digest])
        for other in FORMS[: FORMS.index(form)]:
            self.path(digest, other).unlink(missing_ok=True)
        self.disk.folder(self.path(digest).parent)
        return self.path(digest, form)

    def _unchecked(self, blob: Blob) -> Iterator[bytes]:
        """Whatever the files hold. A missing or undecodable one just ends the stream early."""
        try:
            if self.path(blob.digest).exists():
                yield from file_chunks(self.path(blob.digest))
            elif self.path(blob.digest, ".zst").exists():
                yield from _decompressed(self.path(blob.digest, ".zst"))
            else:
                for part in self.parts(blob.digest):
                    if part.size < blob.size:
                        yield from self._unchecked(part)
        except FileNotFoundError:
            return


def _is_compressible(sample: bytes) -> bool:
    import zstandard

    return len(zstandard.compress(sample, 1)) < WORTH_COMPRESSING * len(sample)


def _decompressed(path: Path) -> Iterator[bytes]:
    import zstandard

    with path.open("rb") as file:
        try:
            yield from zstandard.ZstdDecompressor().read_to_iter(file, write_size=CHUNK)
        except zstandard.ZstdError:
            return
