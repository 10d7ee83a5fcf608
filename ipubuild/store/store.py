"""One process's session with a store."""

import json
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from ipubuild.store import lease
from ipubuild.store.blob import Key, digest_of, leaves
from ipubuild.store.blobs import Blobs
from ipubuild.store.disk import Disk, remove, unique_name
from ipubuild.store.policy import Budget
from ipubuild.store.records import Record, Records

COLLECT_EVERY = 86400  # Seconds. Ages are enforced at least this often while the store is in use.


class Store:
    def __init__(self, folder: Path, pools: dict[str, Budget], trusted: tuple[str, ...] = ()) -> None:
        self.pools = pools
        self.disk = Disk(folder)
        self.lease, self._alive = lease.begin(self.disk)
        self.blobs = Blobs(self.lease)
        self.records = Records(self.lease, list(pools), trusted)
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._counting = threading.Lock()
        self.has_strays = False  # Whether this session may have left blobs that no record names.
        self._is_new = not (self.records.root.exists() or self.blobs.root.exists())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, record: Record, pool: str) -> None:
        self.records.put(record, pool)
        size = sum(blob.size for _, blob in leaves(record.outputs))
        self.count(pool, size=size + self.records.path(record.key, pool).stat().st_size)

    def use(self, key: Key, pool: str) -> Record | None:
        """A record, leased with its blobs. One found in another pool joins this one too."""
        record = self.records.use(key, pool)
        if record is None and (record := self.records.find(key, pool)):
            self.add(record, pool)
        return record

    def count(self, pool: str, **amounts: int) -> None:
        with self._counting:
            self._counts[pool].update(amounts)

    def lock(self, name: str) -> AbstractContextManager[int]:
        """Excludes every other thread and process that uses this store."""
        return self.disk.locked(self.disk.root / "locks" / digest_of(name.encode()))

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        folder = self.disk.folder(self.lease.folder / unique_name())
        try:
            yield folder
        finally:
            remove(folder)

    def read_note(self, name: str) -> dict[str, Any]:
        """Notes are small JSON files that can be lost without harm, so a damaged one reads as empty."""
        with suppress(FileNotFoundError):
            checksum, _, body = (self.disk.root / name).read_bytes().partition(b"\n")
            if checksum == digest_of(body).encode():
                return dict(json.loads(body))
        return {}

    def write_note(self, name: str, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        data = f"{digest_of(body)}\n".encode() + body
        with suppress(OSError):
            self.disk.write(self.disk.root / name, data, self.lease.folder, durable=False)

    def close(self) -> None:
        """Ends the lease, clears up after killed builds, and collects if a budget calls for it."""
        try:
            self.lease.clear()
            with lease.gate(self.disk):
                if self._account() or self.has_strays or lease.survey(self.disk)[1]:
                    from ipubuild.store.collect import collect_within_gate

                    collect_within_gate(self)
                remove(self.lease.folder)
                lease.sweep(self.disk)
        finally:
            os.close(self._alive)

    def _account(self) -> bool:
        """Adds this session's counts to the store's, and says whether a collection is due."""
        usage = self.read_note("usage")
        if self._is_new:
            usage.setdefault("collected", time.time())
        totals = usage.setdefault("pools", {})
        for pool, counts in self._counts.items():
            counts.update(totals.get(pool, {}))
            totals[pool] = counts
        if self._counts:
            self.write_note("usage", usage)
        since = abs(time.time() - usage.get("collected", 0))
        return any(
            totals.get(pool, {}).get("size", 0) > budget.size or since > min(COLLECT_EVERY, budget.age)
            for pool, budget in self.pools.items()
        )
