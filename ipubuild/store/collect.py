"""Keeps each pool within its budget, by marking what it may keep and sweeping the rest."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ipubuild.store import lease
from ipubuild.store.blob import Digest, stored_digests
from ipubuild.store.disk import remove, size_of, size_of_folder
from ipubuild.store.records import Record

if TYPE_CHECKING:
    from ipubuild.store.store import Store

# The rest of a pool is for records whose blobs have gone: keys can still be worked out from those.
BLOB_SHARE = 0.9
NOTE_AGE = 180 * 86400


@dataclass(frozen=True)
class Entry:
    path: Path
    used: float
    size: int  # Of the record alone.
    record: Record | None  # None for a damaged record, or for a scratch folder.
    blobs: frozenset[Digest]  # Those present, with their parts.


class Inventory:
    """What is on disk. It stays true while the gate is held, but for what live sessions add."""

    def __init__(self, store: "Store") -> None:
        self.store = store
        self.files: defaultdict[Digest, dict[Path, int]] = defaultdict(dict)
        for path in store.blobs.root.glob("*/*"):
            self.files[Digest(path.stem)][path] = size_of(path)
        self.pools: defaultdict[str, list[Entry]] = defaultdict(list)
        for path in store.records.files():
            record = store.records.read(path)
            blobs = self.with_parts(stored_digests(record.outputs)) if record else frozenset()
            self.pools[path.parent.name].append(
                Entry(path, path.stat().st_mtime, size_of(path), record, blobs)
            )
        for path in store.disk.root.glob("scratch/*"):
            size = size_of_folder(path)
            self.pools["scratch"].append(Entry(path, path.stat().st_mtime, size, None, frozenset()))

    def with_parts(self, digests: set[Digest]) -> frozenset[Digest]:
        found: set[Digest] = set()
        while digests:
            if (digest := digests.pop()) in self.files and digest not in found:
                found.add(digest)
                digests.update(part.digest for part in self.store.blobs.parts(digest))
        return frozenset(found)

    def size_of(self, digests: frozenset[Digest] | set[Digest]) -> int:
        return sum(sum(self.files[digest].values()) for digest in digests)

    def pool_size(self, pool: str) -> int:
        entries = self.pools[pool]
        blobs = {digest for entry in entries for digest in entry.blobs}
        return sum(entry.size for entry in entries) + self.size_of(blobs)


def collect(store: "Store") -> tuple[int, int]:
    """Returns how many entries were removed, and how many bytes were freed."""
    with lease.gate(store.disk):
        return collect_within_gate(store)


def collect_within_gate(store: "Store") -> tuple[int, int]:
    held = lease.sweep(store.disk)
    inventory = Inventory(store)
    usage = store.read_note("usage")
    now = time.time()
    needed = set(inventory.with_parts({Digest(name) for name in held}))
    removed = freed = 0
    for pool in {*store.pools, *inventory.pools}:
        # A pool that only another project's policy names is not ours to trim.
        budget = store.pools.get(pool)
        kept: set[Digest] = set()
        size = 0
        for entry in sorted(inventory.pools[pool], key=lambda entry: -entry.used):
            pinned = budget is None or entry.path.name in held
            if budget and not pinned and (now - entry.used > budget.age or size + entry.size > budget.size):
                remove(entry.path)
                removed += 1
                freed += entry.size
                continue
            size += entry.size
            extra = inventory.size_of(entry.blobs - kept)
            if pinned or (budget and size + extra <= BLOB_SHARE * budget.size):
                kept |= entry.blobs
                size += extra
        needed |= kept
        usage.setdefault("pools", {}).setdefault(pool, {})["size"] = size
    for digest in inventory.files.keys() - needed:
        for path, size in inventory.files[digest].items():
            remove(path)
            freed += size
    for path in store.disk.root.glob("projects/*"):
        if now - path.stat().st_mtime > NOTE_AGE:
            remove(path)
    store.write_note("usage", usage | {"collected": now})
    return removed, freed
