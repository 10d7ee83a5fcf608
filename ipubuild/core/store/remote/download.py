"""Brings blobs into the local store. Each chunk is kept as it comes, so a download can resume."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ipubuild.core.host import cores
from ipubuild.core.store.blob import Blob, Digest, Tree, digest_of, leaves
from ipubuild.core.store.blobs import Blobs, MissingBlob
from ipubuild.core.store.remote import objects
from ipubuild.core.store.remote.backend import THREADS
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import CHUNK_SIZE, CHUNKS, DEPTH, LISTS, TEXT_LIMIT


class Downloader:
    def __init__(self, link: Link, blobs: Blobs, on_damage: Callable[[str], None]) -> None:
        self._link = link
        self._blobs = blobs
        self._on_damage = on_damage
        self._threads = ThreadPoolExecutor(THREADS)
        self._decoders = ThreadPoolExecutor(cores())  # More would only evict each other's chunks.
        self._locks: dict[Digest, threading.Lock] = {}
        self._listed: set[Digest] = set()
        self._similar: dict[Digest, Blob] = {}
        self.damaged: set[str] = set()  # Names of objects. An upload replaces these.
        # Once glibc has freed a block this large, it stops handing each chunk's buffers back to the kernel.
        bytes(7 * CHUNK_SIZE)

    def note_similar(self, outputs: Tree, earlier: Tree) -> None:
        """Pairs each large output with its namesake. A name may hold a version, so else with the largest."""
        old = dict(leaves(earlier))
        largest = max(old.values(), key=lambda blob: blob.size, default=None)
        for name, blob in leaves(outputs):
            if blob.size > CHUNK_SIZE and largest:
                self._similar[blob.digest] = old.get(name, largest)

    def fetch(self, blobs: Sequence[Blob]) -> None:
        """Takes the lists a level at a time, and with them whatever chunks the store lacks."""
        for _ in range(DEPTH):
            self._blobs.lease.hold(blob.digest for blob in blobs)
            found = self._threads.map(self._chunk_or_parts, blobs)
            if not (blobs := list(dict.fromkeys(part for parts in found for part in parts))):
                return

    def stream(self, blob: Blob) -> Iterator[bytes]:
        """Fetches a blob, and yields its bytes in order as they come. The whole is not checked."""
        pieces = self._pieces(blob)
        coming = deque(self._threads.submit(self._if_absent, piece) for piece in pieces[:THREADS])
        for at, piece in enumerate(pieces, THREADS):
            coming.extend(self._threads.submit(self._if_absent, later) for later in pieces[at : at + 1])
            if data := coming.popleft().result():
                yield data
            else:
                self.fetch([piece])
                yield from self._blobs.chunks(piece)

    def _pieces(self, blob: Blob) -> list[Blob]:
        """A blob cut down to chunks, but for the parts that the store has or the remote lacks."""
        self._blobs.lease.hold([blob.digest])
        pieces = [blob]
        for _ in range(DEPTH):
            large = [piece for piece in pieces if piece.size > CHUNK_SIZE]
            parts = dict(zip(large, self._threads.map(self._chunk_or_parts, large), strict=True))
            if not any(parts.values()):
                break
            pieces = [part for piece in pieces for part in parts.get(piece) or [piece]]
            self._blobs.lease.hold(piece.digest for piece in pieces)
        return pieces

    def _if_absent(self, blob: Blob) -> bytes | None:
        with self._locks.setdefault(blob.digest, threading.Lock()):
            return None if blob.size > CHUNK_SIZE or self._blobs.has(blob) else self._chunk(blob)

    def _chunk_or_parts(self, blob: Blob) -> list[Blob]:
        with self._locks.setdefault(blob.digest, threading.Lock()):
            if self._blobs.has(blob) or (blob.size <= CHUNK_SIZE and self._chunk(blob)):
                return []
            return self._parts(blob)

    def _chunk(self, blob: Blob) -> bytes | None:
        name = f"{CHUNKS}/{blob.digest}"
        if name in self.damaged or (frame := self._link.get(name, objects.frame_limit(blob.size))) is None:
            return None
        if (data := self._decoders.submit(objects.decode_chunk, frame, blob).result()) is None:
            self._note_damage(name)
            return None
        self._blobs.put_download(blob.digest, frame)
        return data

    def _parts(self, blob: Blob) -> list[Blob]:
        name = f"{LISTS}/{blob.digest}"
        if blob.digest in self._listed:
            # The store drops a list whose parts, once read, did not add up to the digest.
            if not (kept := self._blobs.parts(blob.digest)):
                self._note_damage(name)
            return kept
        if (data := self._link.get(name, TEXT_LIMIT)) is None:
            return []
        if (parts := objects.decode_list(data, blob)) is None:
            self._note_damage(name)
            return []
        if not self._blobs.is_whole_file(blob.digest):  # Another build may just have made it.
            self._blobs.put_parts(blob.digest, parts, durable=False)
            self._listed.add(blob.digest)
            self._reuse(self._similar.pop(blob.digest, None), parts)
        return parts

    def _reuse(self, similar: Blob | None, parts: list[Blob]) -> None:
        """What was built here is stored whole, so it must be cut to show the chunks that it has."""
        if similar and self._blobs.is_whole_file(similar.digest):
            wanted = {part.digest for part in parts if not self._blobs.has(part)}
            with suppress(MissingBlob):
                for chunk in objects.cut(self._blobs.chunks(similar) if wanted else ()):
                    if (digest := digest_of(chunk)) in wanted:
                        self._blobs.put_download(digest, chunk, form="")

    def _note_damage(self, name: str) -> None:
        self.damaged.add(name)
        self._on_damage(name)
