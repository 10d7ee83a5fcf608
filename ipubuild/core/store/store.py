"""One process's session with a store."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.errors import prefixed
from ipubuild.core.places import USUAL_BASE
from ipubuild.core.store import claims, lease
from ipubuild.core.store.blob import digest_of, leaves
from ipubuild.core.store.blobs import CANNOT_WRITE, Blobs
from ipubuild.core.store.collect import collect_within_gate
from ipubuild.core.store.disk import Disk, remove, unique_name
from ipubuild.core.store.notes import read_note, write_note
from ipubuild.core.store.policy import Budget
from ipubuild.core.store.records import Record, Records

COLLECT_EVERY = 86400  # Seconds. Ages are enforced at least this often while the store is in use.


class Store(AbstractContextManager["Store"]):
    def __init__(
        self,
        folder: Path,
        pools: dict[str, Budget],
        trusted: tuple[str, ...] = (),
        work: Path = USUAL_BASE,
        places: Path = USUAL_BASE,
    ) -> None:
        self.pools, self._places = pools, places
        self.disk = Disk(folder)
        self.lease, self._alive = lease.begin(self.disk, work)
        self.blobs = Blobs(self.lease)
        self.records = Records(self.lease, list(pools), trusted)
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._counting, self._making = threading.Lock(), threading.Lock()
        self._has_outside = False
        self.has_strays = False  # Whether this session may have left blobs that no record names.
        self.may_collect = True  # Whether it collects as it closes, if that is due.
        self._is_new = not (self.records.root.exists() or self.blobs.root.exists())

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, record: Record, pool: str, *, durable: bool = True) -> None:
        own = self.records.put(record, pool, durable=durable)
        size = sum(blob.size for _, blob in leaves(record.outputs)) + (record.log.size if record.log else 0)
        self.count(pool, size=own + size)

    def count(self, pool: str, **amounts: int) -> None:
        with self._counting:
            self._counts[pool].update(amounts)

    def open_lock(self, name: str) -> int:
        return self.disk.open(self.disk.root / "locks" / digest_of(os.fsencode(name)), os.O_RDWR)

    def outside_folder(self) -> Path:
        """Makes `lease.outside`. It goes with this session, or with the next if this one is killed."""
        outside = self.lease.outside
        with self._making:
            if not self._has_outside:
                with prefixed(CANNOT_WRITE, OSError):
                    self.disk.write(
                        self.lease.folder / lease.OUTSIDE, bytes(outside), self.lease.folder, durable=False
                    )
                with prefixed(f"Cannot make a folder for stages in {outside.parent}", OSError):
                    outside.mkdir(0o700, parents=True)
                self._has_outside = True
        return outside

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        folder = self.disk.folder(self.lease.folder / unique_name())
        try:
            yield folder
        finally:
            remove(folder)

    def close(self) -> None:
        """Ends the lease, clears up after killed builds, and collects if a budget calls for it."""
        # The lease is closed before its folder goes, as NFS keeps a file that is still open.
        with os.fdopen(self._alive) as alive:
            if self._has_outside:
                remove(self.lease.outside)
            self.lease.clear()
            with lease.gate(self.disk):
                if dead := lease.survey(self.disk)[1]:
                    claims.sweep(self._places)
                if (self._account() or self.has_strays or dead) and self.may_collect:
                    collect_within_gate(self.blobs, self.records, self.pools)
                alive.close()
                lease.sweep(self.disk)
        sessions = self.disk.root / "sessions"
        observed.names(sessions, "*")  # One that comes later may need sweeping.
        for folder in sessions, self.disk.root.parent:  # Their modes say whether a build can use the store.
            observed.is_dir(folder)

    def _account(self) -> bool:
        """Adds this session's counts to the store's, and says whether a collection is due."""
        usage = read_note(self.lease, "usage")
        if self._is_new:
            usage.setdefault("collected", time.time())
        totals = usage.setdefault("pools", {})
        for pool, counts in self._counts.items():
            counts.update(totals.get(pool, {}))
            totals[pool] = counts
        if self._counts:
            write_note(self.lease, "usage", usage)
        since = abs(time.time() - usage.get("collected", 0))
        return any(
            totals.get(pool, {}).get("size", 0) > budget.size or since > min(COLLECT_EVERY, budget.age)
            for pool, budget in self.pools.items()
        )
