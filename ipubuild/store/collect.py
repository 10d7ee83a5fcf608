"""Keeps each pool within its budget, by marking what it may keep and sweeping the rest."""

import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ipubuild.store import lease
from ipubuild.store.blob import Digest, stored_digests
from ipubuild.store.blobs import Blobs
from ipubuild.store.disk import remove, size_of, size_of_folder
from ipubuild.store.notes import read_note, write_note
from ipubuild.store.policy import Budget
from ipubuild.store.records import Records

# The rest of a pool is for records whose blobs have gone: keys can still be worked out from those.
BLOB_SHARE = 0.9
NOTE_AGE = 180 * 86400


class Entry(NamedTuple):
    path: Path
    used: float
    size: int  # Of the record alone.
    blobs: frozenset[Digest]  # Those present, with their parts.


class Inventory:
    """What is on disk. It stays true while the gate is held, but for what live sessions add."""

    def __init__(self, blobs: Blobs, records: Records) -> None:
        self._blobs = blobs
        self.files: defaultdict[Digest, dict[Path, int]] = defaultdict(dict)
        for path in blobs.root.glob("*/*"):
            self.files[Digest(path.stem)][path] = size_of(path)
        self.pools: defaultdict[str, list[Entry]] = defaultdict(list)
        for path in records.files():
            record = records.read(path)
            digests = self.with_parts(stored_digests(record.outputs)) if record else frozenset()
            entry = Entry(path, path.stat().st_mtime, size_of(path), digests)
            self.pools[path.parent.name].append(entry)
        for path in blobs.disk.root.glob("scratch/*"):
            size = size_of_folder(path)
            self.pools["scratch"].append(Entry(path, path.stat().st_mtime, size, frozenset()))

    def with_parts(self, digests: set[Digest]) -> frozenset[Digest]:
        found: set[Digest] = set()
        while digests:
            if (digest := digests.pop()) in self.files and digest not in found:
                found.add(digest)
                digests.update(part.digest for part in self._blobs.parts(digest))
        return frozenset(found)

    def size_of(self, digests: frozenset[Digest] | set[Digest]) -> int:
        return sum(sum(self.files[digest].values()) for digest in digests)

    def pool_size(self, pool: str) -> int:
        entries = self.pools[pool]
        blobs = {digest for entry in entries for digest in entry.blobs}
        return sum(entry.size for entry in entries) + self.size_of(blobs)


def collect_within_gate(blobs: Blobs, records: Records, pools: dict[str, Budget]) -> tuple[int, int]:
    """Returns how many entries were removed, and how many bytes were freed."""
    held = lease.sweep(blobs.disk)
    inventory = Inventory(blobs, records)
    usage = read_note(blobs.lease, "usage")
    now = time.time()
    needed = set(inventory.with_parts({Digest(name) for name in held}))
    removed = freed = 0
    for pool in {*pools, *inventory.pools}:
        # A pool that only another project's policy names is not ours to trim.
        budget = pools.get(pool)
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
    for path in blobs.disk.root.glob("projects/*"):
        if now - path.stat().st_mtime > NOTE_AGE:
            remove(path)
    write_note(blobs.lease, "usage", usage | {"collected": now})
    return removed, freed
