"""Sends blobs, but for the chunks that the remote has. So an upload too resumes where it stopped."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

from ipubuild.core.store.blob import Blob, Digest, digest_of
from ipubuild.core.store.blobs import Blobs, MissingBlob
from ipubuild.core.store.remote import objects
from ipubuild.core.store.remote.backend import THREADS, Fault
from ipubuild.core.store.remote.link import Link
from ipubuild.core.store.remote.objects import CHUNK_SIZE, CHUNKS, LISTS, TEXT_LIMIT, TooLarge


class Uploader:
    def __init__(self, link: Link, blobs: Blobs, damaged: set[str]) -> None:
        self._link = link
        self._blobs = blobs
        self._damaged = damaged
        self._threads = ThreadPoolExecutor(THREADS)
        self._readers = ThreadPoolExecutor(THREADS)  # They wait for the threads above.
        self._room = threading.Semaphore(THREADS)  # For chunks in memory.
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._sent: dict[Digest, set[str]] = {}  # The objects that each blob consists of.

    def send(self, blobs: Sequence[Blob], then: Callable[[], None], chunks: Sequence[bytes] = ()) -> None:
        """Calls `then`, which writes the record, once every blob is there, and the record's own `chunks`."""
        names = self._send_all(blobs, chunks)
        then()
        # A prune may have taken an object that was found there. If it does so after this check, it will also
        # find the record, and remove it.
        if not self._are_there(names):
            self._sent.clear()
            if not self._are_there(self._send_all(blobs, chunks)):
                raise Fault("it does not keep what it is sent")

    def _are_there(self, names: set[str]) -> bool:
        return all(self._threads.map(self._link.has, names))

    def _send_all(self, blobs: Sequence[Blob], chunks: Sequence[bytes]) -> set[str]:
        # A large blob fills the line alone, and cutting several at once would only take more memory.
        small = self._readers.map(self._send, [blob for blob in blobs if blob.size <= CHUNK_SIZE])
        large = (self._send(blob) for blob in blobs if blob.size > CHUNK_SIZE)
        return {name for names in chain(small, large) for name in names} | _names(self._send_chunks(chunks))

    def _send(self, blob: Blob) -> set[str]:
        with self._locks[blob.digest]:
            if (names := self._sent.get(blob.digest)) is None:
                names = self._sent[blob.digest] = self._send_afresh(blob)
            return names

    def _send_afresh(self, blob: Blob) -> set[str]:
        if self._blobs.is_whole_file(blob.digest):
            parts = self._send_chunks(objects.cut(self._blobs.chunks(blob)))
            names = _names(parts)
        elif self._blobs.has(blob) and self._blobs.is_sound(blob):
            parts = self._blobs.parts(blob.digest)
            names = {name for part in parts for name in self._send(part)}
        else:
            raise MissingBlob(blob.digest)
        if len(parts) == 1:
            return names
        name, data = f"{LISTS}/{blob.digest}", objects.encode_list(parts)
        if len(data) > TEXT_LIMIT:
            raise TooLarge(f"the list of one file's {len(parts):,} parts is above {TEXT_LIMIT >> 20} MiB")
        if self._link.get(name, TEXT_LIMIT) != data:
            self._link.put(name, data)
        return names | {name}

    def _send_chunks(self, chunks: Iterable[bytes]) -> list[Blob]:
        """Each is named by its own digest, so a damaged local blob can plant nothing wrong."""
        sending: list[Future[Blob]] = []
        for data in chunks:
            self._link.check(writing=True)
            self._room.acquire()
            sending.append(self._threads.submit(self._send_chunk, data))
        return [each.result() for each in sending]

    def _send_chunk(self, data: bytes) -> Blob:
        try:
            chunk = Blob(digest_of(data), len(data))
            name = f"{CHUNKS}/{chunk.digest}"
            with self._locks[name]:
                if name in self._damaged or not self._link.has(name):
                    self._link.put(name, objects.compress(data))
                    self._damaged.discard(name)
            return chunk
        finally:
            self._room.release()


def _names(chunks: Iterable[Blob]) -> set[str]:
    return {f"{CHUNKS}/{chunk.digest}" for chunk in chunks}
